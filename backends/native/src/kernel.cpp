#include "kernel.h"

#include "isa/detect.h"

namespace quantkit {

KernelFactory make_conv, make_depthwise, make_max_pool, make_avg_pool, make_add, make_compare, make_copy,
    make_dequantize, make_quantize, make_requantize;

std::unique_ptr<Kernel> make_kernel(const std::string& name, const std::string& isa,
                                    const Attributes& attributes, WeightStore& store) {
  static constexpr std::pair<const char*, KernelFactory*> kFactories[] = {
      {"add", make_add},
      {"avg_pool", make_avg_pool},
      {"compare", make_compare},
      {"conv", make_conv},
      {"copy", make_copy},
      {"depthwise", make_depthwise},
      {"dequantize", make_dequantize},
      {"max_pool", make_max_pool},
      {"quantize", make_quantize},
      {"requantize", make_requantize},
  };
  for (const auto& [known, factory] : kFactories) {
    if (name == known) return factory(microkernels_for(isa), attributes, store);
  }
  throw std::invalid_argument("there is no kernel named " + name);
}

}  // namespace quantkit
