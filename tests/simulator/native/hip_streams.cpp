// The stand-in HIP's streams and events. Work is done as it is queued, unless `late_streams` is
// set. It is then done only when something waits for it, which is as late as HIP allows.
#include "hip_runtime.h"

namespace {

using Shared = std::shared_ptr<Stream>;
using Event = Stream::Mark;

class Streams {
 public:
  // Null if there is no such stream. A null handle is the current device's null stream.
  Shared find(void* handle) {
    if (!handle) return null_stream();
    std::lock_guard lock(mutex_);
    auto found = created_.find(handle);
    return found == created_.end() ? nullptr : found->second;
  }

  Stream* create(bool blocking) {
    Shared stream = open(blocking);
    std::lock_guard lock(mutex_);
    if (stream) created_[stream.get()] = stream;
    return stream.get();
  }

  void destroy(void* handle) {
    std::lock_guard lock(mutex_);
    created_.erase(handle);
  }

  std::vector<Stream::Mark> ends(int ordinal) {
    std::lock_guard lock(mutex_);
    std::vector<Stream::Mark> marks;
    if (null_[ordinal]) marks.push_back(null_[ordinal]->end());
    for (auto& [handle, stream] : created_)
      if (stream->ordinal == ordinal) marks.push_back(stream->end());
    return marks;
  }

  // The null stream waits for all blocking streams, and each of those for the null stream.
  Shared find_in_turn(void* handle) {
    Shared stream = find(handle);
    if (!stream || !stream->blocking) return stream;
    for (auto& mark : ends(stream->ordinal))
      if (mark.stream != stream && mark.stream->blocking && (!handle || is_null(mark.stream)))
        stream->follow(mark);
    return stream;
  }

 private:
  static Shared open(bool blocking) {
    Device* device = runtime().device(current_ordinal());
    if (!device) return nullptr;
    take_queue_memory(*device);
    return std::make_shared<Stream>(current_ordinal(), blocking);
  }

  Shared null_stream() {
    std::lock_guard lock(mutex_);
    Shared& stream = null_[current_ordinal()];
    return stream ? stream : stream = open(true);
  }

  bool is_null(const Shared& stream) {
    std::lock_guard lock(mutex_);
    return stream == null_[stream->ordinal];
  }

  std::mutex mutex_;
  std::map<void*, Shared> created_;
  Shared null_[8];
};

Streams& streams() {
  static Streams* instance = new Streams;
  return *instance;
}

int no_such_stream() { return fail(runtime().devices.empty() ? kNoDevice : kInvalidHandle); }

// Gives `use` the place that a stream has been filled to.
template <class Use>
int with_end_of(void* handle, Use use) {
  runtime();
  Shared stream = streams().find_in_turn(handle);
  return stream ? use(stream->end()) : no_such_stream();
}

int token(void** handle) {
  *handle = reinterpret_cast<void*>(8);
  return 0;
}

}  // namespace

int enqueue(void* handle, Stream::Work work, bool wait) {
  return with_end_of(handle, [&](Stream::Mark end) {
    end.stream->push(std::move(work));
    if (wait || !driver().late_streams) end.stream->end().wait();
    return 0;
  });
}

void finish_streams(int ordinal) {
  for (auto& mark : streams().ends(ordinal)) mark.wait();
}

extern "C" {

int hipStreamCreateWithFlags(void** handle, unsigned flags) {
  constexpr unsigned kNonBlocking = 1;
  *handle = streams().create(!(flags & kNonBlocking));
  return *handle ? 0 : fail(kNoDevice);
}
int hipStreamCreate(void** handle) { return hipStreamCreateWithFlags(handle, 0); }

int hipStreamDestroy(void* handle) {
  if (!handle) return fail(kInvalidHandle);
  int error = hipStreamSynchronize(handle);
  streams().destroy(handle);
  return error;
}

int hipGetStreamDeviceId(void* handle) {
  Shared stream = streams().find(handle);
  return stream ? stream->ordinal : -1;
}

int hipStreamSynchronize(void* handle) {
  if (driver().stream_error) return driver().stream_error;
  return with_end_of(handle, [](Stream::Mark end) { return end.wait(), 0; });
}

int hipStreamQuery(void* handle) {
  if (driver().stream_error) return driver().stream_error;
  return with_end_of(handle, [](Stream::Mark end) { return end.poll() ? 0 : kNotReady; });
}

int hipStreamWaitEvent(void* handle, Event* event, unsigned) {
  if (!event) return fail(kInvalidHandle);
  return with_end_of(handle, [=](Stream::Mark end) { return end.stream->follow(*event), 0; });
}

int hipDeviceSynchronize() {
  if (!runtime().device(current_ordinal())) return fail(kNoDevice);
  finish_streams(current_ordinal());
  return 0;
}

int hipLaunchHostFunc(void* handle, void (*function)(void*), void* data) {
  return enqueue(handle, [=] { function(data); });
}

int hipEventCreate(Event** event) { return *event = new Event, 0; }
int hipEventCreateWithFlags(Event** event, unsigned) { return hipEventCreate(event); }
int hipEventDestroy(Event* event) { return delete event, 0; }
int hipEventSynchronize(Event* event) { return event ? (event->wait(), 0) : fail(kInvalidHandle); }
int hipEventQuery(Event* event) {
  if (!event) return fail(kInvalidHandle);
  return event->poll() ? 0 : kNotReady;
}
int hipEventRecord(Event* event, void* handle) {
  if (!event) return fail(kInvalidHandle);
  return with_end_of(handle, [=](Stream::Mark end) { return *event = end, 0; });
}

// Graphs are not simulated: captured work runs like any other, and a replay does nothing.
int hipStreamEndCapture(void*, void** graph) { return token(graph); }
int hipGraphInstantiate(void** graph, void*, void*, char*, size_t) { return token(graph); }
int hipThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int own_mode = 0;
  std::swap(*mode, own_mode);
  return 0;
}
}
