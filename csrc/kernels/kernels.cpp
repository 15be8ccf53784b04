// These kernels multiply in float32. This file is compiled once for each instruction set, with KERNELS as the name of
// its table.

#include "attention.h"
#include "gemv.h"
#include "gradients.h"
#include "quantize.h"

namespace moefuse {
namespace {

Size workspace_floats(const Matrix& matrix, Size tokens) {
  Size floats = 0;
  if (matrix.gemv)
    with_gemv(matrix, [&](auto kind) { floats = decltype(kind)::type::workspace_floats(matrix, tokens); });
  return floats > kTileFloats ? floats : kTileFloats;
}

void multiply(const Matmul& p, Workspace& workspace) {
  const Matrix& matrix = *p.matrix;
  if (matrix.gemv && matrix.transposed)
    return with_float_type(matrix.values.type, [&](auto tag) { gemv_transposed<tag.type>(p); });
  if (matrix.gemv && with_gemv(matrix, [&](auto kind) { typename decltype(kind)::type(p, workspace).run(); })) return;
  workspace.packed_for = nullptr;
  gemm(p, workspace);
}

}  // namespace

const Kernels KERNELS = {kLanes, workspace_floats, multiply, dgrad, kBackwardFloats, wgrad,        expand,
                         upcast, round_in_place,   activate, sum,   attend,          quantize_int4};

}  // namespace moefuse
