#include "current_call.h"

namespace ortrocm::hooks {
namespace {

using memory::Call;

struct Worker {
  void* (*start)(void*);
  void* argument;
  Call call;
};

void* work(void* data) {
  std::unique_ptr<Worker> worker(static_cast<Worker*>(data));
  Scoped scope(current_call, &worker->call);
  void* result = worker->start(worker->argument);
  memory::Lock lock;
  worker->call.set_refusal(std::nullopt);
  return result;
}

}  // namespace

int record_failure(int status, memory::Step step) {
  if (status == 0 || !current_call) return status;
  memory::Lock lock;
  current_call->model->failed_step = step;
  return status;
}

int create_worker_thread(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                         void* argument) {
  if (!current_call) return pthread_create(thread, attributes, start, argument);
  auto* worker = new Worker{start, argument, Call(current_call->model, Call::kWorker)};
  int status = pthread_create(thread, attributes, work, worker);
  if (status != 0) delete worker;
  return status;
}

}  // namespace ortrocm::hooks
