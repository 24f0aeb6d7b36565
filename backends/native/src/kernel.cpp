#include "kernel.h"

#include "isa/detect.h"

namespace quantkit {
namespace {

std::map<std::string, KernelFactory*>& factories() {
  static std::map<std::string, KernelFactory*> by_name;
  return by_name;
}

}  // namespace

Registration::Registration(const char* name, KernelFactory* factory) { factories()[name] = factory; }

std::unique_ptr<Kernel> make_kernel(const std::string& name, const std::string& isa,
                                    const Attributes& attributes, WeightStore& store) {
  const auto found = factories().find(name);
  if (found == factories().end()) throw std::invalid_argument("there is no kernel named " + name);
  return found->second(microkernels_for(isa), attributes, store);
}

}  // namespace quantkit
