// The Python module takes addresses and trusts them: backends/cpu/ is its only caller.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#if defined(MOEFUSE_ARM)
#include <sys/auxv.h>
#endif

#include "decoder.h"

namespace nb = nanobind;

namespace moefuse {
namespace {

// Returns the kernels that this CPU can run.
std::map<std::string, InstructionSet> instruction_sets() {
  std::map<std::string, InstructionSet> sets{{"baseline", {&baseline_kernels, &baseline_integer_kernels}}};
#if defined(MOEFUSE_X86)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;  // AVX2 implies F16C.
  sets["avx2"] = {&avx2_kernels, &avx2_integer_kernels};
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return sets;
  sets["avx512"] = {&avx512_kernels, &avx2_integer_kernels};
  if (__builtin_cpu_supports("avx512vnni")) sets["vnni"] = {&avx512_kernels, &vnni_integer_kernels};
#elif defined(MOEFUSE_ARM)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets["dotprod"] = {&baseline_kernels, &dotprod_integer_kernels};
#endif
  return sets;
}

using Address = std::uintptr_t;
template <class Element> Element* pointer(Address address) { return reinterpret_cast<Element*>(address); }

// `layer` is this call's own copy. `results` has the addresses of y, then perhaps of `Routed`, then perhaps of `Saved`.
void run(Layer layer, const InstructionSet& set, int threads, const nb::list& addresses, const nb::args& results) {
  const auto bind = [&](std::initializer_list<Array*> arrays) {
    for (Array* array : arrays)
      if (array->argument >= 0) array->data = pointer<char>(nb::cast<Address>(addresses[array->argument]));
  };
  Experts &routed = layer.routed, &shared = layer.shared;
  bind({&layer.x, &layer.weights, &layer.ids, &layer.expert_map, &layer.router_bias, &layer.selection_bias,
        &routed.gate_up_bias, &routed.down_bias, &routed.gate_up_lora.b, &routed.down_lora.b});
  for (Matrix* matrix : {&layer.router, &layer.shared_gate, &routed.gate, &routed.up, &routed.down, &shared.gate,
                         &shared.up, &shared.down, &routed.gate_up_lora.a, &routed.down_lora.a})
    bind({&matrix->values, &matrix->scale, &matrix->zero, &matrix->global_scale});
  Address to[8] = {};
  for (std::size_t at = 0; at < results.size(); ++at) to[at] = nb::cast<Address>(results[at]);
  const Outputs outputs{pointer<char>(to[0]),         pointer<float>(to[1]), pointer<float>(to[2]),
                        pointer<std::int32_t>(to[3]), pointer<char>(to[4]),  pointer<char>(to[5]),
                        pointer<char>(to[6]),         pointer<char>(to[7])};
  const nb::gil_scoped_release released;
  run_layer(layer, outputs, set, threads);
}

void dense(const Linear& linear, const InstructionSet& set, int threads, Type type, Address x, Address y, Size tokens) {
  run_dense(linear, type, pointer<char>(x), pointer<char>(y), tokens, set, threads);
}

void decode(const DecoderLayer& layer, const InstructionSet& set, int threads, const DecoderStep& step) {
  run_decoder_layer(layer, step, set, threads);
}

// Returns the addresses of each dict's values, and then a null. Python would touch each value, and miss the cache.
nb::bytes identities(const nb::list& dicts) {
  std::vector<PyObject*> found;
  for (nb::handle dict : dicts) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value);) found.push_back(value);
    found.push_back(nullptr);
  }
  return nb::bytes(found.data(), found.size() * sizeof(PyObject*));
}

void run_grouped(const Linear& linear, const InstructionSet& set, int threads, const Operand& x, const Sorted& sorted,
                 Size typical_rows, const LowRank& low_rank, float scale, const Operand& out) {
  run_linear(linear, x, sorted, typical_rows, low_rank, scale, out, set, threads);
}

void wgrad(const InstructionSet& set, int threads, const Operand& left, const Operand& right, const Sorted& sorted,
           Address factors, const Array& out) {
  run_wgrad(left, right, sorted, pointer<float>(factors), out, set, threads);
}

// Returns whether every weight was finite.
bool quantize_int4(const InstructionSet& set, int threads, Type type, Address weights, Size rows, Size columns,
                   Address codes, Address scales) {
  const Size groups = columns / kInt4Group, row_bytes = columns * (type == Type::float32 ? 4 : 2);
  bool finite = true;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(&& : finite)
  for (Size row = 0; row < rows; ++row)
    finite = finite && set.floats->quantize_int4(type, pointer<char>(weights) + row * row_bytes, groups,
                                                 pointer<char>(codes) + row * columns / 2,
                                                 pointer<char>(scales) + 2 * row * groups);
  return finite;
}

// Python gives an address where a record has a pointer.
template <class Field> using Given = std::conditional_t<std::is_pointer_v<Field>, Address, Field>;

// Python builds a record from its fields, in their order, or empty.
template <class Record, class... Fields> nb::class_<Record> record(nb::module_& module, const char* name) {
  return nb::class_<Record>(module, name)
      .def("__init__", [](Record* self) { new (self) Record{}; })
      .def("__init__", [](Record* self, Given<Fields>... fields) { new (self) Record{(Fields)fields...}; });
}

template <class Enum> void choices(nb::module_& module, const char* name, std::initializer_list<const char*> names) {
  nb::enum_<Enum> bound(module, name);
  int value = 0;
  for (const char* choice : names) bound.value(choice, static_cast<Enum>(value++));
}

}  // namespace
}  // namespace moefuse

NB_MODULE(_kernels, module) {
  using namespace moefuse;
  nb::set_leak_warnings(false);  // Prepared layers live until the process ends.
  choices<Type>(module, "Type", {"float32", "bfloat16", "float16", "e4m3", "e8m0", "e2m1",   "int4",   "int8",
                                 "uint8",   "int32",    "int64",   "q4_0", "q4_1", "q5_0",   "q5_1",   "q8_0",
                                 "q2_k",    "q3_k",     "q4_k",    "q5_k", "q6_k", "iq4_nl", "iq4_xs", "gguf_mxfp4"});
  choices<Function>(module, "Function", {"silu", "gelu", "gelu_tanh", "relu", "relu2"});
  choices<Scoring>(module, "Scoring", {"softmax", "sigmoid", "sqrt_softplus"});
  record<Array, int, Type, Size, Size, Size, Size, char*>(module, "Array");
  record<Matrix, Array, Array, Array, Array, Size, Size, Size, Size, Size, bool, bool, bool>(module, "Matrix");
  record<Activation, Function, bool, float, float, float, bool, float, float>(module, "Activation");
  record<Adapter, Matrix, Array, float>(module, "Adapter");
  record<Experts, Matrix, Matrix, Matrix, Size, bool, Array, Array, Adapter, Adapter>(module, "Experts");
  record<Routing, Scoring, bool, bool, bool, Size, Size, float>(module, "Routing");
  record<Layer, Size, Size, Size, Array, Array, Array, Array, Size, Matrix, Matrix, Array, Array, Routing, Experts,
         Experts, Activation, bool, Size, Size>(module, "Layer")
      .def("run", run);
  const nb::call_guard<nb::gil_scoped_release> released;
  record<Operand, Array, Size, Size>(module, "Operand");
  record<Sorted, std::int32_t*, std::int32_t*, Size, Size, Size>(module, "Sorted");
  record<LowRank, Operand, Array>(module, "LowRank");
  record<Projection, Matrix, Array, Size, Size, Size>(module, "Projection");
  record<Linear, std::vector<Projection>, bool, Size, Size, Size>(module, "Linear")
      .def("run_dense", dense, released)
      .def("run_grouped", run_grouped, released);
  record<Norm, Array, Size, float>(module, "Norm");
  record<Dense, Linear, std::vector<Size>, std::vector<Array>>(module, "Dense");
  record<DecoderStep, char*, char*, char*, char*, char*, Size, bool*, Size, char*, char*, Size, Size>(module,
                                                                                                      "DecoderStep");
  record<DecoderLayer, Type, Size, Size, Size, Size, Size, Norm, Norm, Norm, Norm, Dense, Dense, float, float, Layer>(
      module, "DecoderLayer")
      .def("run", decode, released);
  module.def("identities", identities);
  nb::class_<InstructionSet>(module, "InstructionSet");
  module.def("wgrad", wgrad, released);
  module.def("quantize_int4", quantize_int4, released);
  module.def("instruction_sets", instruction_sets);
}
