#include "process.h"

#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "../memory/gpu.h"
#include "../vendor_api.h"

namespace ortrocm::compiler {
namespace {

using memory::Lock;

// A child that is stuck in the GPU's driver cannot be killed.
constexpr std::chrono::seconds kLongestDeath(10);

// The child ends when this closes, so a fork of the parent must not keep it open. There is only
// one, since a child needs the turn.
std::atomic<int> open_channel = -1;
const int closes_in_forks = pthread_atfork(nullptr, nullptr, [] {
  if (int channel = open_channel.exchange(-1); channel >= 0) close(channel);
});

Message unable(const std::string& reason) {
  Message message{Message::kUnable};
  reason.copy(message.text, sizeof message.text - 1);
  return message;
}

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const auto& each : strings) pointers.push_back(const_cast<char*>(each.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Returns an errno. In a session of its own, the child does not get the terminal's Ctrl-C.
int spawn(pid_t& pid, const Command& command, int channel) {
  // The child's numbers lie above the parent's, so that no dup2 overwrites another's source.
  int first = std::max({STDERR_FILENO, channel, command.model, command.program}) + 1;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, channel, first + kChannel);
  posix_spawn_file_actions_adddup2(&actions, command.model, first + kModel);
  posix_spawn_file_actions_adddup2(&actions, command.program, first + kProgram);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  std::vector<std::string> words = {command.path, std::to_string(first)};
  words.insert(words.end(), command.words.begin(), command.words.end());
  int error = posix_spawn(&pid, command.path.c_str(), &actions, &attributes,
                          pointers_to(words).data(), pointers_to(command.environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

// Any other signal comes from outside, as from the kernel's OOM killer or from seccomp.
bool is_crash(const siginfo_t& death) {
  int signal = death.si_status;
  return death.si_code == CLD_EXITED || signal == SIGSEGV || signal == SIGBUS ||
         signal == SIGABRT || signal == SIGILL || signal == SIGFPE || signal == SIGTRAP;
}

}  // namespace

// memory::mutex guards `channel`, `stopped` and `outcome`. The rest is the serving thread's.
struct Process::State {
  Turn turn;
  memory::Call call;
  pid_t parent = getpid(), child = 0;
  int channel = -1;
  uint64_t overhead = 0, booked = 0;
  bool stopped = false;
  std::optional<Message> outcome = {};
  std::weak_ptr<void> spare = {};

  memory::Supply& supply() { return call.model->gpu.supply; }

  void serve() {
    bool started = false;
    std::optional<Message> last;
    if (!book(overhead)) last = unable("its memory does not fit");
    for (Message message{}; booked >= overhead && receive_message(channel, message);) {
      if (message.kind == Message::kStarted) {
        started = true;
      } else if (message.kind != Message::kBook) {
        if (!last) last = message;
      } else if (book(overhead + message.number)) {
        send_message(channel, message);
      } else {
        last = unable("its memory does not fit");
        last->held = booked - overhead;
        last->wanted = message.number;
        break;
      }
    }
    auto death = bury();
    if (!last && death && is_crash(*death))
      last = {Message::kCrashed, death->si_code == CLD_EXITED ? 0u : death->si_status};
    if (!started && (!last || last->kind == Message::kCrashed)) last = unable("it did not start");
    end(last);
  }

  bool book(uint64_t total) {
    std::shared_ptr<void> in_use;  // The child must not be asked to give way to itself.
    Lock lock;
    if (!(in_use = spare.lock())) return false;
    if (total <= booked) {
      supply().refund(call.account(), booked - total);
    } else if (supply().book(lock, call, total - booked, [] { return 0; }).refusal) {
      return false;
    }
    booked = total;
    return true;
  }

  // Says how the child died, unless the program has reaped it. Its pid may then be another's.
  std::optional<siginfo_t> bury() {
    siginfo_t death{};
    shutdown(channel, SHUT_RDWR);
    if (waitid(P_PID, child, &death, WEXITED | WNOHANG | WNOWAIT) != 0) return std::nullopt;
    kill(-child, SIGKILL);
    while (waitid(P_PID, child, &death, WEXITED) != 0)
      if (errno != EINTR) return std::nullopt;
    return death;
  }

  void end(std::optional<Message> last) {
    std::shared_ptr<void> leaving;  // It goes after the lock.
    Lock lock;
    if ((leaving = spare.lock())) supply().spares.remove(leaving);
    supply().refund(call.account(), booked);
    open_channel = -1;
    if (channel >= 0) close(channel);
    turn = nullptr;
    outcome = last.value_or(unable(stopped ? "its memory was needed" : "it was killed"));
    memory::progress.notify_all();
  }

  void stop() {
    if (getpid() != parent) return;
    Lock lock;
    if (outcome) return;
    stopped = true;
    shutdown(channel, SHUT_RDWR);
    memory::progress.wait_for(lock, kLongestDeath, [&] { return outcome.has_value(); });
  }
};

Process::Process(Turn turn, std::shared_ptr<memory::Model> model, const Command& command)
    : state_(new State{std::move(turn), {std::move(model), memory::Call::kWorker}}) {
  State& state = *state_;
  state.overhead = command.overhead;
  int ends[2];
  int error = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? errno : 0;
  if (!error) {
    open_channel = state.channel = ends[0];
    error = spawn(state.child, command, ends[1]);
    close(ends[1]);
  }
  if (error) {
    state.end(unable(command.path + " cannot be started: " + strerror(error)));
    return;
  }
  {
    std::shared_ptr<void> spare(&state, [state = state_](void*) mutable {
      std::exchange(state, nullptr)->stop();  // `State::spare` keeps this function alive.
    });
    state.spare = spare;
    Lock lock;
    state.supply().spares.touch(state.call.account(), spare, {}, true);
  }
  try {
    std::thread([state = state_] { state->serve(); }).detach();
  } catch (const std::system_error&) {
    state.bury();
    state.end(unable("this process may have no more threads"));
  }
}

std::optional<Message> Process::outcome() const {
  Lock lock;
  return state_->outcome;
}

void Process::stop() { state_->stop(); }

}  // namespace ortrocm::compiler
