// fastctr._C. Importing it registers the CPU ops; the module itself only reports and selects instruction
// sets.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/common/isa.h"

PYBIND11_MODULE(_C, module) {
  module.def("built_isas", &fastctr::cpu::built_isas, "The instruction sets in this build, slowest first.");
  module.def("usable_isas", &fastctr::cpu::usable_isas, "Those of them that this processor can run.");
  module.def("isa", &fastctr::cpu::isa_name, "The instruction set in use.");
  module.def("set_isa", &fastctr::cpu::set_isa, "Use another instruction set.", pybind11::arg("name"));
}
