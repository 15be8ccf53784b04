// Compiled once for each instruction set, with KERNELS as the name of its table.

#include "epilogues.h"
#include "stream.h"
#include "tile.h"

namespace moefuse {
namespace {

Size workspace_floats(const Matrix& matrix, Size tokens) {
  if (!matrix.streams) return kTileFloats;
  const StreamMemory layout(matrix);
  return layout.tokens_at + tokens * layout.token_floats;
}

void multiply(const Product& p, Workspace& workspace) {
  const Matrix& matrix = *p.matrix;
  if (!matrix.streams) {
    workspace.arranged_tokens = nullptr;
    multiply_in_tiles(p, workspace.memory);
  } else if (matrix.transposed) {
    with_float_type(matrix.values.type, [&](auto tag) { stream_transposed<tag.type>(p); });
  } else {
    with_format(matrix, [&](auto format) { Stream<decltype(format)>(p, workspace).run(); });
  }
}

}  // namespace

const Kernels KERNELS = {workspace_floats, multiply, widen, activate, sum};

}  // namespace moefuse
