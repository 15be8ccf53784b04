// Compiled once for each instruction set, with KERNELS as the name of its table.

#include "epilogues.h"
#include "stream.h"
#include "tile.h"

namespace moefuse {
namespace {

Size workspace_floats(const Matrix& matrix, Size tokens) {
  Size floats = 0;
  if (matrix.streams)
    with_stream(matrix, [&](auto kind) { floats = decltype(kind)::type::workspace_floats(matrix, tokens); });
  return floats > kTileFloats ? floats : kTileFloats;
}

void multiply(const Product& p, Workspace& workspace) {
  const Matrix& matrix = *p.matrix;
  if (matrix.streams && matrix.transposed)
    return with_float_type(matrix.values.type, [&](auto tag) { stream_transposed<tag.type>(p); });
  if (matrix.streams && with_stream(matrix, [&](auto kind) { typename decltype(kind)::type(p, workspace).run(); }))
    return;
  workspace.arranged_for = nullptr;
  multiply_in_tiles(p, workspace.memory);
}

}  // namespace

const Kernels KERNELS = {workspace_floats, multiply, widen, activate, sum};

}  // namespace moefuse
