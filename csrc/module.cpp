// The Python module takes addresses and trusts them: backends/cpu/native.py is its only caller.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "layer.h"

namespace nb = nanobind;

namespace moefuse {
namespace {

// Returns the kernels that this CPU can run.
std::map<std::string, const Kernels*> instruction_sets() {
  std::map<std::string, const Kernels*> sets{{"baseline", &baseline_kernels}};
#if defined(MOEFUSE_X86)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;  // AVX2 implies F16C.
  sets["avx2"] = &avx2_kernels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    sets["avx512"] = &avx512_kernels;
#endif
  return sets;
}

template <class Element> Element* pointer(std::uintptr_t address) { return reinterpret_cast<Element*>(address); }

// `layer` is this call's own copy.
void run(Layer layer, const Kernels& kernels, int threads, const nb::list& addresses, std::uintptr_t y,
         std::uintptr_t logits, std::uintptr_t weights, std::uintptr_t ids) {
  const auto bind = [&](std::initializer_list<Array*> arrays) {
    for (Array* array : arrays)
      if (array->argument >= 0) array->data = pointer<char>(nb::cast<std::uintptr_t>(addresses[array->argument]));
  };
  Experts &routed = layer.routed, &shared = layer.shared;
  bind({&layer.x, &layer.weights, &layer.ids, &layer.expert_map, &layer.router_bias, &layer.selection_bias,
        &routed.gate_up_bias, &routed.down_bias});
  for (Matrix* matrix : {&layer.router, &layer.shared_gate, &routed.gate, &routed.up, &routed.down, &shared.gate,
                         &shared.up, &shared.down})
    bind({&matrix->values, &matrix->scale, &matrix->zero, &matrix->global_scale});
  const Outputs outputs{pointer<char>(y), pointer<float>(logits), pointer<float>(weights), pointer<std::int32_t>(ids)};
  const nb::gil_scoped_release released;
  run_layer(layer, outputs, kernels, threads);
}

// Python builds a record from its fields, in the order of records.h, or empty.
template <class Record, class... Fields> nb::class_<Record> record(nb::module_& module, const char* name) {
  return nb::class_<Record>(module, name)
      .def("__init__", [](Record* self) { new (self) Record{}; })
      .def("__init__", [](Record* self, Fields... fields) { new (self) Record{fields...}; });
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
  choices<Type>(module, "Type",
                {"float32", "bfloat16", "float16", "e4m3", "e8m0", "e2m1", "int4", "int8", "uint8", "int32", "int64"});
  choices<Function>(module, "Curve", {"silu", "gelu", "gelu_tanh", "relu", "relu2"});
  choices<Scoring>(module, "Scoring", {"softmax", "sigmoid", "sqrt_softplus"});
  record<Array, int, Type, Size, Size, Size, Size>(module, "Array");
  record<Matrix, Array, Array, Array, Array, Size, Size, Size, Size, bool, bool>(module, "Matrix");
  record<Activation, Function, bool, float, float, float>(module, "Activation");
  record<Experts, Matrix, Matrix, Matrix, Size, bool, Array, Array>(module, "Experts");
  record<Routing, Scoring, bool, bool, Size, Size, float>(module, "Routing");
  record<Layer, Size, Size, Size, Array, Array, Array, Array, Size, Matrix, Matrix, Array, Array, Routing, Experts,
         Experts, Activation, bool, Size, Size>(module, "Layer")
      .def("run", run);
  nb::class_<Kernels>(module, "Kernels");
  module.def("instruction_sets", instruction_sets, nb::rv_policy::reference);
}
