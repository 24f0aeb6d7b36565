#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

namespace quantkit {
namespace {

// Long enough to bridge the gap between two layers or two runs, where waking a thread would cost more.
constexpr std::chrono::microseconds kSpinTime{200};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 256; ++spin) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();  // The thread that we wait for may need this very core.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

// Linux may wake a thread on the core of the one that woke it, and leave the two there for many runs.
void leave_core([[maybe_unused]] int core) {
#ifdef __linux__
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) != 0) return;
  // The wait for a busy core can be long, and a mask that someone else has set meanwhile must stand.
  cpu_set_t now;
  if (sched_getaffinity(0, sizeof now, &now) == 0 && !CPU_EQUAL(&now, &others)) return;
  sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

// The items that a member has left. Its owner takes from the front, and the others from the back.
class alignas(kCacheLine) Stretch {
 public:
  void assign(Range items) { ends_.store(items.begin | items.end << 32, std::memory_order_relaxed); }

  std::optional<Index> take(bool front) {
    for (Index ends = ends_.load(std::memory_order_relaxed);;) {
      const Index begin = ends & INT32_MAX, end = ends >> 32;
      if (begin == end) return std::nullopt;
      const Index rest = front ? ends + 1 : ends - (Index{1} << 32);
      if (ends_.compare_exchange_weak(ends, rest, std::memory_order_relaxed)) return front ? begin : end - 1;
    }
  }

 private:
  std::atomic<Index> ends_;
};

struct Job {
  const void* body;
  void (*call)(const void*, Index, int);
  std::vector<Stretch> stretches;
  std::atomic<bool> failed = false;
  std::exception_ptr failure = nullptr;

  void work(int member) noexcept {
    try {
      for (std::size_t turn = 0; turn < stretches.size(); ++turn) {
        Stretch& stretch = stretches[(member + turn) % stretches.size()];
        while (const auto item = stretch.take(turn == 0)) {
          if (failed.load(std::memory_order_relaxed)) return;
          call(body, *item, member);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

}  // namespace

// A thread that lives as long as the process, and so is never joined: not at exit, nor after a fork.
class alignas(kCacheLine) Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
  }

  void post(Job& job, int member) {
    job_ = &job;
    member_ = member;
    callers_core_.store(current_core(), std::memory_order_relaxed);
    announce(kPosted);
  }

  // Withdraws the job if the worker has not begun it, and otherwise waits for its end.
  void collect() {
    State posted = kPosted;
    if (!state_.compare_exchange_strong(posted, kIdle)) await(kIdle);
  }

 private:
  enum State { kIdle, kPosted, kWorking };

  void serve() {
    sigset_t interrupt;  // Ctrl-C belongs to the application's threads.
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);
    for (;;) {
      await(kPosted);
      leave_core(callers_core_.load(std::memory_order_relaxed));
      State posted = kPosted;
      if (!state_.compare_exchange_strong(posted, kWorking)) continue;
      job_->work(member_);
      announce(kIdle);
    }
  }

  void announce(State state) {
    state_ = state;
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  void await(State state) {
    // Spin again after every wake: a job that was withdrawn meanwhile means that the next one is near.
    while (!spin_until([&] { return state_ == state; })) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      if (state_ != state) changed_.wait(lock);
      --sleepers_;
    }
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<int> sleepers_ = 0;
  std::atomic<int> callers_core_ = -1;
  Job* job_ = nullptr;
  int member_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

class Pool {
 public:
  static Pool* current() { return current_; }

  void lend(int threads, std::vector<Worker*>& workers) {
    workers.reserve(threads);
    const std::lock_guard lock(mutex_);
    ++busy_;
    for (; std::ssize(workers) + 1 < threads && busy_ < std::max(threads, cores_); ++busy_) {
      if (idle_.empty() && !hire()) break;
      workers.push_back(idle_.back());
      idle_.pop_back();
    }
  }

  void take_back(const std::vector<Worker*>& workers) {
    const std::lock_guard lock(mutex_);
    idle_.insert(idle_.end(), workers.rbegin(), workers.rend());
    busy_ -= 1 + static_cast<int>(workers.size());
  }

 private:
  // A forked child has none of the threads, and perhaps a locked mutex, so it starts a pool of its own.
  static Pool* first() {
    pthread_atfork(nullptr, nullptr, [] { current_ = new Pool; });
    return new Pool;
  }

  // A system that refuses another thread only makes the team smaller.
  bool hire() try {
    idle_.reserve(busy_);  // So that taking workers back cannot fail.
    idle_.push_back(new Worker);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  static inline Pool* current_ = first();
  const int cores_ = static_cast<int>(std::thread::hardware_concurrency());
  std::mutex mutex_;
  std::vector<Worker*> idle_;
  int busy_ = 0;  // Callers and lent workers.
};

Team::Team(int threads) {
  if (threads == 1) return;
  pool_ = Pool::current();
  pool_->lend(threads, workers_);
}

Team::~Team() {
  if (pool_ == Pool::current()) pool_->take_back(workers_);
}

void Team::share_out(Index items, const void* body, void (*call)(const void*, Index, int)) {
  require(items <= INT32_MAX, "a step has too many items");
  const int members = static_cast<int>(std::min<Index>(size(), items));
  Job job{body, call, std::vector<Stretch>(members)};
  for (int member = 0; member < members; ++member)
    job.stretches[member].assign(share(items, members, member));
  for (int member = 1; member < members; ++member) workers_[member - 1]->post(job, member);
  job.work(0);
  for (int member = 1; member < members; ++member) workers_[member - 1]->collect();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace quantkit
