// The OpenMP threads that work for a calling thread. team_size.h says why their number changes.
#pragma once

#include <ATen/Parallel.h>
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <utility>

#include "team_size.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace volery {

// How long the calling thread has been ready to run without a core, in all. Only Linux tells.
// Elsewhere it is zero, so the team stays whole.
inline double seconds_without_core() {
  struct Schedstat {
    const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    ~Schedstat() { close(file); }
  };
  thread_local Schedstat own;
  long long waited_ns = 0;
  if (char text[80] = {}; pread(own.file, text, sizeof text - 1, 0) > 0) {
    std::sscanf(text, "%*s %lld", &waited_ns);
  }
  return waited_ns * 1e-9;
}

class Team {
 public:
  static Team& own() {
    thread_local Team team;
    return team;
  }

  // The threads for the next parallel region. It is never more than torch is set to use.
  int size() {
    const int most = fitted_most_ ? fitted_most_ : at::get_num_threads();
    if (most > 1 && now() - reviewed_at_ >= TeamSize::kPeriodSeconds) review(most);
    if (fitted_most_) set_default_threads(size_.of(most));
    return size_.of(most);
  }

  // Between these two calls, which do not nest, torch's own operators and compiled graphs get the
  // same threads as the kernels, and all of them get at most `cores`.
  void fit_torch(int cores) {
    torch_threads_ = at::get_num_threads();
    fitted_most_ = std::min(torch_threads_, cores);
    size();
  }

  void restore_torch() {
    if (std::exchange(fitted_most_, 0)) set_default_threads(torch_threads_);
  }

 private:
  static double now() {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(time).count();
  }

  // at::set_num_threads would also change what other threads of the process start with.
  static void set_default_threads([[maybe_unused]] int threads) {
#ifdef _OPENMP
    omp_set_num_threads(threads);
#endif
  }

  void review(int most) {
    const int threads = size_.of(most), starved = count_starved(threads);
    // The less of a core the caller gets, the longer a retry takes, so its waits extend the pause.
    size_.review(now() - seconds_without_core(), most, starved);
    // The threads that come back must not be judged by their waits from before.
    if (size_.of(most) > threads) count_starved(size_.of(most));
    reviewed_at_ = now();
  }

  int count_starved([[maybe_unused]] int threads) const {
    int starved = 0;
#pragma omp parallel num_threads(threads) reduction(+ : starved) if (threads > 1)
    {
      thread_local double waited = 0;
      const double before = std::exchange(waited, seconds_without_core());
      starved += TeamSize::is_starved(waited - before, now() - reviewed_at_);
    }
    return starved;
  }

  TeamSize size_;
  double reviewed_at_ = 0;
  int fitted_most_ = 0, torch_threads_ = 0;
};

}  // namespace volery
