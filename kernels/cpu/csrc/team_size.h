// Decides how many threads to compute with, on a machine that may have other work to do.
//
// A decode step has hundreds of short parallel regions, and at the end of each the threads spin
// until all have arrived. Spinning is what makes the regions cheap on an idle machine. But a thread
// that has lost its core holds up the rest for a whole time slice, region after region. So the team
// sheds threads while some of them wait for a core, and now and then it tries all of them again.
#pragma once

#include <algorithm>

namespace volery {

class TeamSize {
 public:
  static constexpr double kPeriodSeconds = 0.02;  // between reviews; it spans several time slices

  // Two threads that each run for half of the time do no more than one.
  static bool is_starved(double waited_seconds, double seconds) {
    return waited_seconds > 0.4 * seconds;
  }

  int of(int most) const { return std::max(most - shed_, 1); }

  // `starved` counts the threads that were so since the last review.
  void review(double now, int most, int starved) {
    if (starved && of(most) > 1) {
      if (!shed_) pause_ = std::min(2 * pause_, kLongestPauseSeconds);
      shed_ += (starved + 1) / 2;  // two of them may have been sharing one core
      retry_at_ = now + pause_;
    } else if (!shed_) {
      pause_ = std::max(pause_ / 2, kShortestPauseSeconds);
    } else if (now >= retry_at_) {
      shed_ = 0;
    }
  }

 private:
  // A short burst of other work costs a short pause, and lasting work makes the retries rare.
  static constexpr double kShortestPauseSeconds = kPeriodSeconds / 2, kLongestPauseSeconds = 1;

  int shed_ = 0;
  double pause_ = kShortestPauseSeconds, retry_at_ = 0;
};

}  // namespace volery
