// Runs the plans that tests/backends/native/recording.py writes to standard input, without Python.
//
// Every array gets a heap block of exactly its size, so that ASan sees the first stray byte.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>

#include "isa/detect.h"
#include "plan.h"

namespace quantkit {
namespace {

using Bytes = std::vector<std::uint8_t>;

Index unread = 0;  // What is left of the current request.

void read_exactly(void* into, Index size) {
  if (size > 0 && std::fread(into, size, 1, stdin) != 1) std::exit(0);
  unread -= size;
}

template <class T = Index>
T read_number() {
  T value;
  read_exactly(&value, sizeof value);
  return value;
}

template <class Sequence>
Sequence read_sequence() {
  Sequence items(read_number(), 0);
  read_exactly(items.data(), items.size() * sizeof items[0]);
  return items;
}

constexpr auto read_text = read_sequence<std::string>;
constexpr auto read_indices = read_sequence<std::vector<Index>>;

void write_bytes(const void* bytes, Index size) {
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size > 0) std::fwrite(bytes, size, 1, stdout);
}

void write_text(const std::string& text) { write_bytes(text.data(), std::ssize(text)); }

// Writes one byte too many, for the test that the sanitizers would notice.
struct Overrun final : Kernel, Step {
  std::unique_ptr<Step> bind(const Operands& operands, const Attributes&, int) const override {
    auto step = std::make_unique<Overrun>();
    step->end = operands[0].extent().end;
    return step;
  }

  void run(Index, std::uint8_t* const* data, std::uint8_t*) const override { data[0][end] = 1; }

  Index end = 0;
};

const Registration kOverrun("overrun", [](const Microkernels&, const Attributes&, WeightStore&) {
  return std::unique_ptr<Kernel>(new Overrun);
});

// Frees its arrays as soon as the call is over, as Python may.
struct OwnedAttributes : Attributes {
  OwnedAttributes() {
    for (Index left = read_number(); left > 0; --left) {
      const std::string name = read_text();
      numbers[name] = read_number<double>();
    }
    for (Index left = read_number(); left > 0; --left) {
      const std::string name = read_text();
      arrays[name] = blocks.emplace_back(read_sequence<Bytes>());
    }
  }

  std::list<Bytes> blocks;
};

std::shared_ptr<Kernel> read_kernel() {
  const std::string name = read_text(), isa = read_text();
  WeightStore store(0);  // Each piece then has a block of its own.
  return make_kernel(name, isa, OwnedAttributes(), store);
}

void read_step(Plan& plan) {
  const auto kernel = read_kernel();
  Operands operands(read_number());
  for (View& view : operands)
    view = {read_number(), read_number(), read_number(), read_indices(), read_indices()};
  plan.add(kernel, operands, OwnedAttributes());
}

// The answer is an empty text and then the arrays, or only a text that says why the plan was refused.
void replay_one_run() {
  Batching batching{read_number(), read_number(), read_indices()};
  Plan plan(batching, static_cast<int>(read_number()));
  for (Index left = read_number(); left > 0; --left) read_step(plan);

  std::vector<Bytes> blocks(read_number());
  std::vector<Buffer> arrays;
  for (Bytes& block : blocks) {
    const Index first = read_number(), writable = read_number();
    block = read_sequence<Bytes>();
    arrays.push_back({block.data() + first, {-first, std::ssize(block) - first}, writable != 0});
  }
  Memory arena(plan.arena_size());
  std::memset(arena.data(), 0xA5, arena.size());  // No kernel may count on finding zeros.
  plan.run(arrays, arena, [] {});
  write_text("");
  for (const Bytes& block : blocks) write_bytes(block.data(), std::ssize(block));
}

}  // namespace
}  // namespace quantkit

int main() {
  using namespace quantkit;
  std::string isas;
  for (const std::string& isa : supported_isas()) isas += isa + " ";
  write_text(isas);
  for (;;) {
    std::fflush(stdout);
    unread = read_number();
    try {
      replay_one_run();
    } catch (const std::exception& refusal) {
      while (unread > 0) read_number<char>();
      write_text(refusal.what());
    }
  }
}
