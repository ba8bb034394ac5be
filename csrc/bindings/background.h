// One thread that does jobs when they are due. It exists only while there are jobs.
//
// It is no Python thread: programs join all that threading.enumerate() lists, and gevent would turn
// one into a greenlet. Posting a job also takes no lock that Ctrl-C could leave held.
#pragma once

#include <chrono>
#include <functional>

#include "../query/hip.h"

namespace ortrocm::background {

using Clock = std::chrono::steady_clock;

// The job is called, and destroyed, with the GIL. False if it never will be, as once Python exits.
bool post(const Hip& hip, Clock::time_point due, std::function<void()> job);

}  // namespace ortrocm::background
