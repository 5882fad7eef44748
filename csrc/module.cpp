// fastctr._C. Importing it registers the CPU ops; the module itself has only what needs no tensor.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/common/isa.h"
#include "cpu/common/routes.h"
#include "data/bindings.h"
#include "ops/huge_pages.h"

PYBIND11_MODULE(_C, module) {
  module.def("built_isas", &fastctr::cpu::built_isas, "The instruction sets in this build, slowest first.");
  module.def("usable_isas", &fastctr::cpu::usable_isas, "Those of them that this processor can run.");
  module.def("isa", &fastctr::cpu::isa_name, "The instruction set in use.");
  module.def("set_isa", &fastctr::cpu::set_isa, "Use another instruction set.", pybind11::arg("name"));
  module.def("routes", &fastctr::cpu::routes, "The routes of the CPU kernels, as op.name.");
  module.def("routes_taken", &fastctr::cpu::routes_taken, "Those that this thread took since it last asked.");
  module.def("prefer_huge_pages", &fastctr::prefer_huge_pages, "Advise them for an address and a size.");
  fastctr::bind_vocabulary(module);
}
