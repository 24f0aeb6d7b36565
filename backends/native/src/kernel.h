// A Kernel holds what needs no input shape, such as packed weights. A Step is a kernel bound to shapes.
//
// Every quantized tensor here is unsigned. Python flips the top bit of a signed one, and moves its zero
// point.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "attributes.h"
#include "memory.h"
#include "micro/microkernels.h"
#include "view.h"

namespace quantkit {

// The output, and then the inputs.
using Operands = std::vector<View>;
constexpr int kMaxOperands = 7;

// Thrown by a step that was asked to check its input.
struct NotFinite : std::exception {
  const char* what() const noexcept override { return "an input holds NaN or infinity"; }
};

// Work cut into items that can run in any order, on any thread. Neighbouring items share data.
class Step {
 public:
  virtual ~Step() = default;

  // `data` points at the first element of each operand; `scratch` is the calling thread's own.
  virtual void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const = 0;

  Index items = 1;
  Index scratch_size = 0;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // Throws unless the operands are just what the step will read and write. The kernel outlives the step.
  virtual std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const = 0;
};

using KernelFactory = std::unique_ptr<Kernel>(const Microkernels&, const Attributes&, WeightStore&);

// A constant of this type beside a kernel makes it known to `make_kernel`.
struct Registration {
  Registration(const char* name, KernelFactory* factory);
};

std::unique_ptr<Kernel> make_kernel(const std::string& name, const std::string& isa, const Attributes&,
                                    WeightStore&);

}  // namespace quantkit
