#include "parent.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>

namespace ortrocm::compiler {
namespace {

int channel = -1;
pid_t own_pid = 0;

// MIGraphX starts programs of its own, which are in this process's group.
[[noreturn]] void die() {
  kill(-own_pid, SIGKILL);
  _exit(1);
}

// PR_SET_PDEATHSIG would fire when the parent's starting thread ends, so this watches the channel.
void* watch_parent(void*) {
  pollfd hangup{channel, POLLRDHUP, 0};
  while (poll(&hangup, 1, -1) <= 0) continue;
  die();
}

// The parent may never see the exit status, since programs reap children that are not theirs.
void tell_crash(int signal) {
  if (getpid() == own_pid) send_message(channel, {Message::kCrashed, uint64_t(signal)});
  if (signal) raise(signal);
}

void set_signals() {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  signal(SIGCHLD, SIG_DFL);  // MIGraphX waits for the programs that it starts.
  for (int number : {SIGPIPE, SIGXFSZ}) signal(number, SIG_IGN);
  struct sigaction action = {};
  action.sa_handler = tell_crash;
  action.sa_flags = SA_RESETHAND;
  for (int number : {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP})
    sigaction(number, &action, nullptr);
}

// A server's listening socket, say, must close when the server closes it.
void close_inherited(int first) {
  DIR* folder = opendir("/proc/self/fd");
  if (!folder) finish(Message::kUnable, "/proc is not mounted");
  while (dirent* entry = readdir(folder)) {
    int descriptor = atoi(entry->d_name);
    if (descriptor >= first && descriptor < first + kDescriptors)
      fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    else if (descriptor > STDERR_FILENO && !(fcntl(descriptor, F_GETFD) & FD_CLOEXEC))
      close(descriptor);
  }
  closedir(folder);
}

}  // namespace

void attach_to_parent(int first) {
  channel = first + kChannel;
  own_pid = getpid();
  set_signals();
  close_inherited(first);
  atexit([] { tell_crash(0); });
  // When the host runs out of memory, the kernel is to kill this process and not the service.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  pthread_t watcher;
  if (pthread_create(&watcher, nullptr, watch_parent, nullptr) != 0)
    finish(Message::kUnable, "it may start no thread");
  pthread_detach(watcher);
}

void tell_started() { send_message(channel, {Message::kStarted}); }

void book(uint64_t bytes) {
  Message message{Message::kBook, bytes};
  if (!send_message(channel, message) || !receive_message(channel, message)) die();
}

void finish(Message::Kind outcome, const std::string& text) {
  std::cout.flush();
  fflush(stdout);
  Message message{outcome};
  text.copy(message.text, sizeof message.text - 1);
  send_message(channel, message);
  _exit(0);
}

}  // namespace ortrocm::compiler
