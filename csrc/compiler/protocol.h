// What the compiling process and its parent say to each other, one packet at a time.
//
// The parent gives the job as arguments: the first of three consecutive descriptors, and then words
// of the form NAME=VALUE, which src/ortrocm/compiling/child.py writes.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstdint>

namespace ortrocm::compiler {

enum Descriptor { kChannel, kModel, kProgram, kDescriptors };

struct Message {
  enum Kind : uint64_t {
    kStarted,   // HIP and MIGraphX are up, so from now on a crash is the compiler's own.
    kBook,      // It is about to hold `number` bytes of the GPU. The parent echoes this if it may.
    kCompiled,  // The program is in its file.
    kFailed,    // MIGraphX cannot compile the model, and `text` is its reason.
    kUnable,    // This process cannot do the job, although the parent might. `text` says why.
    kCrashed,   // `number` is the signal, or 0 if a library has called exit().
  };

  Kind kind;
  uint64_t number = 0;
  char text[2000] = "";
  uint64_t held = 0, wanted = 0;  // Its bytes of the GPU, if the parent has refused it more.
};

inline bool send_message(int channel, const Message& message) {
  ssize_t size;
  while ((size = send(channel, &message, sizeof message, MSG_NOSIGNAL)) < 0 && errno == EINTR) {
  }
  return size == sizeof message;
}

// False once the other side has gone.
inline bool receive_message(int channel, Message& message) {
  ssize_t size;
  while ((size = recv(channel, &message, sizeof message, 0)) < 0 && errno == EINTR) {
  }
  message.text[sizeof message.text - 1] = '\0';
  return size == sizeof message;
}

}  // namespace ortrocm::compiler
