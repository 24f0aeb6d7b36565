// The Python bindings of the compiled code. _core.pyi states its types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <list>

#include "caches.h"
#include "isa/detect.h"
#include "micro/dot_kernels.h"
#include "micro/matrix_kernels.h"
#include "plan.h"
#include "team.h"

namespace nb = nanobind;

namespace quantkit {
namespace {

// Keeps the memory of Python arrays in place for as long as it lives.
class Loans {
 public:
  ~Loans() {
    for (Py_buffer& loan : loans_) PyBuffer_Release(&loan);
  }

  Buffer borrow(nb::handle array, int layout = PyBUF_STRIDES) {
    Py_buffer& loan = loans_.emplace_back();
    if (PyObject_GetBuffer(array.ptr(), &loan, layout) != 0) throw nb::python_error();
    Range extent{0, loan.itemsize};
    for (int axis = 0; axis < loan.ndim; ++axis) {
      (loan.strides[axis] < 0 ? extent.begin : extent.end) += (loan.shape[axis] - 1) * loan.strides[axis];
    }
    return {static_cast<std::uint8_t*>(loan.buf), loan.len > 0 ? extent : Range{}, !loan.readonly};
  }

 private:
  std::list<Py_buffer> loans_;
};

bool is_number(nb::handle value) {
  return nb::isinstance<nb::float_>(value) || nb::isinstance<nb::int_>(value);
}

std::span<const std::uint8_t> bytes_of(nb::handle array, Loans& loans) {
  const Buffer buffer = loans.borrow(array, PyBUF_C_CONTIGUOUS);
  return {buffer.data, static_cast<std::size_t>(buffer.extent.size())};
}

Attributes read_attributes(const nb::dict& values, Loans& loans) {
  Attributes attributes;
  for (const auto [key, value] : values) {
    const auto name = nb::cast<std::string>(key);
    if (is_number(value)) {
      attributes.numbers[name] = nb::cast<double>(value);
    } else {
      attributes.arrays[name] = bytes_of(value, loans);
    }
  }
  return attributes;
}

std::shared_ptr<Kernel> prepare(const std::string& name, const std::string& isa, const nb::dict& values,
                                WeightStore& store) {
  Loans loans;
  return make_kernel(name, isa, read_attributes(values, loans), store);
}

using ViewFields = std::tuple<Index, Index, Index, std::vector<Index>, std::vector<Index>>;

void add_step(Plan& plan, std::shared_ptr<Kernel> kernel, const std::vector<ViewFields>& views,
              const nb::dict& values) {
  Operands operands;
  for (const auto& [buffer, offset, item_size, shape, strides] : views) {
    operands.push_back({buffer, offset, item_size, shape, strides});
  }
  Loans loans;
  plan.add(std::move(kernel), operands, read_attributes(values, loans));
}

// Steps in which any number or array may be a symbol: an object that names a `register` of its trace.
class PlanTemplate {
 public:
  PlanTemplate() = default;
  PlanTemplate(const PlanTemplate&) = delete;

  void add(std::shared_ptr<Kernel> kernel, const nb::list& views, const nb::dict& values) {
    Entry& entry = entries_.emplace_back(Entry{std::move(kernel), Operands(views.size())});
    for (std::size_t i = 0; i < views.size(); ++i) {
      const auto [buffer, offset, item_size, shape, strides] =
          nb::cast<std::tuple<Index, nb::object, Index, nb::tuple, nb::tuple>>(views[i]);
      View& view = entry.operands[i] = {buffer, 0, item_size};
      read(offset, view.offset);
      read(shape, view.shape);
      read(strides, view.strides);
    }
    for (const auto [key, value] : values) {
      const auto name = nb::cast<std::string>(key);
      if (is_number(value)) {
        entry.attributes.numbers[name] = nb::cast<double>(value);
      } else if (!nb::hasattr(value, "register")) {
        entry.attributes.arrays[name] = bytes_of(value, constants_);
      } else if (nb::hasattr(value, "shape")) {
        arrays_.push_back({&entry.attributes.arrays[name], register_of(value)});
      } else {
        numbers_.push_back({&entry.attributes.numbers[name], register_of(value)});
      }
    }
  }

  // Fills the symbols in place, which is safe because it holds the GIL throughout.
  void bind(Plan& plan, const nb::list& registers) {
    Loans loans;
    const auto at = [&](std::size_t index) { return nb::handle(PyList_GetItem(registers.ptr(), index)); };
    require(registers.size() >= registers_, "a register is missing");
    for (const auto& [field, index] : sizes_) *field = nb::cast<Index>(at(index));
    for (const auto& [field, index] : numbers_) *field = nb::cast<double>(at(index));
    for (const auto& [field, index] : arrays_) *field = bytes_of(at(index), loans);
    plan.reserve(std::ssize(entries_));
    for (const Entry& entry : entries_) plan.add(entry.kernel, entry.operands, entry.attributes);
  }

 private:
  struct Entry {
    std::shared_ptr<Kernel> kernel;
    Operands operands;
    Attributes attributes;
  };

  // The fields to fill, each with its register.
  template <class T>
  using Symbols = std::vector<std::pair<T*, std::size_t>>;

  std::size_t register_of(nb::handle symbol) {
    const auto index = nb::cast<std::uint32_t>(symbol.attr("register"));
    registers_ = std::max<std::size_t>(registers_, index + std::size_t{1});
    return index;
  }

  void read(nb::handle value, Index& field) {
    if (nb::hasattr(value, "register")) {
      sizes_.push_back({&field, register_of(value)});
    } else {
      field = nb::cast<Index>(value);
    }
  }

  void read(const nb::tuple& values, std::vector<Index>& fields) {
    fields.resize(values.size());
    for (std::size_t i = 0; i < fields.size(); ++i) read(values[i], fields[i]);
  }

  std::deque<Entry> entries_;  // Which stay in place as more are added.
  Symbols<Index> sizes_;
  Symbols<double> numbers_;
  Symbols<std::span<const std::uint8_t>> arrays_;
  std::size_t registers_ = 0;
  Loans constants_;
};

// Lets other Python threads run for as long as it lives.
class WithoutGil {
 public:
  ~WithoutGil() { take_gil(); }

  void check_signals() {
    take_gil();
    std::exception_ptr raised;
    if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
    state_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

 private:
  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would abort the process
  // in a destructor. So such a thread sleeps here instead, as it does by itself from Python 3.14.
  [[gnu::noinline]] void take_gil() {
    struct Sleeper {
      bool unwinding = true;
      ~Sleeper() {
        while (unwinding) pause();
      }
    } sleeper;
    PyEval_RestoreThread(state_);
    sleeper.unwinding = false;
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

std::vector<double> run_plan(const Plan& plan, const nb::list& arrays, Memory& arena, bool timed) {
  Loans loans;
  std::vector<Buffer> buffers;
  buffers.reserve(arrays.size());
  for (const nb::handle array : arrays) buffers.push_back(loans.borrow(array));
  std::vector<double> seconds(timed ? plan.steps() : 0);
  WithoutGil released;
  plan.run(buffers, arena, [&] { released.check_signals(); }, seconds);
  return seconds;
}

void translate_step_error(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const StepError& error) {
    PyErr_SetObject(static_cast<PyObject*>(type),
                    nb::make_tuple(error.step, error.what(), error.bad_input).ptr());
  }
}

// A memcpy on several threads, with which the CUDA backend fills pinned memory.
void copy_bytes(nb::handle source, nb::handle target, int threads) {
  constexpr Index kShare = 64 << 10;
  Loans loans;
  const Buffer from = loans.borrow(source, PyBUF_C_CONTIGUOUS),
               to = loans.borrow(target, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  const Index size = std::min(from.extent.end, to.extent.end), shares = divide_up(size, kShare);
  nb::gil_scoped_release released;
  Team(std::clamp<Index>(shares, 1, threads)).for_each(shares, [&](Index share, int) {
    std::memcpy(to.data + share * kShare, from.data + share * kShare,
                std::min(kShare, size - share * kShare));
  });
}

}  // namespace
}  // namespace quantkit

NB_MODULE(_core, module) {
  using namespace quantkit;
  nb::set_leak_warnings(false);  // A session that lives until exit is no leak.

  PyObject* step_error = PyErr_NewException("quantkit.backends.native._core.StepError", nullptr, nullptr);
  module.attr("StepError") = nb::handle(step_error);
  nb::register_exception_translator(translate_step_error, step_error);

  module.def("supported_isas", supported_isas);
  module.def("request_tiles", request_tiles);
  module.def("spin", [](const std::string& isa, Index rounds) {
    const Microkernels& micro = microkernels_for(isa);
    return micro.matrix ? micro.matrix->spin(rounds) : micro.dot.spin(rounds);
  });
  module.def("level2_cache_size", [] { return caches().level2; });
  module.def("copy_bytes", copy_bytes);
  module.def("prepare", prepare);
  nb::class_<Kernel>(module, "Kernel");
  nb::class_<WeightStore>(module, "WeightStore").def(nb::init<Index>());
  nb::class_<Memory>(module, "Memory").def(nb::init<Index>()).def_prop_ro("size", &Memory::size);
  nb::class_<Plan>(module, "Plan")
      .def("__init__", [](Plan* plan, Index samples, Index slice, std::vector<Index> strides,
                          int threads) { new (plan) Plan({samples, slice, std::move(strides)}, threads); })
      .def("add", add_step)
      .def_prop_ro("arena_size", &Plan::arena_size)
      .def("run", run_plan);
  nb::class_<PlanTemplate>(module, "PlanTemplate")
      .def(nb::init<>())
      .def("add", &PlanTemplate::add)
      .def("bind", &PlanTemplate::bind);
}
