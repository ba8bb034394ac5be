// Random programs. The checked driver fails on an overlap, an early reuse or a leak.
#include <random>
#include <thread>

#include "rig.h"

namespace {

struct Random : std::mt19937_64 {
  using std::mt19937_64::mt19937_64;
  size_t below(size_t bound) { return (*this)() % bound; }
  bool one_in(size_t count) { return below(count) == 0; }
};

// One run of a network, a step at a time. The network's number decides the tensors' lifetimes, and
// their sizes for a shape. Now and then a run strays from that, as real ones do.
class Program {
 public:
  Program(Rig& rig, std::shared_ptr<Model> model, size_t network, Random& random, bool waits)
      : run(rig, std::move(model), {1 + int64_t(random.below(8)), 1 + int64_t(random.below(8))},
            random.one_in(10) ? Call::kCopy : Call::kRun, waits, random.one_in(20)),
        graph_(network),
        random_(random),
        strays_(random.one_in(4)) {}

  Run run;
  std::vector<void*> alive;

  // False when it has finished, or has been refused memory.
  bool step() {
    if (!run.call.started || ++steps_ > 40) return false;
    auto& shape = run.call.record.shape.dimensions;
    size_t size = 1 + graph_.below(size_t{64} << graph_.below(15));
    size *= shape[0] * (graph_.one_in(2) ? shape[1] : 1);
    if (strays_ && random_.one_in(8)) size *= 3;
    for (size_t copies = graph_.one_in(8) ? 3 : 1; copies > 0; --copies)
      if (!allocate(size, false)) return false;
    if (strays_ && random_.one_in(8)) {
      if (!allocate(1 + random_.below(8 * kMiB), random_.one_in(2))) return false;
      free(alive.size() - 1);
    }
    while (alive.size() > 1 && !graph_.one_in(2)) free(graph_.below(alive.size()));
    if (strays_ && random_.one_in(30)) free(random_.below(alive.size()));
    return true;
  }

  // Returns whether the outcome can be trusted. Outputs are added to `kept`.
  bool finish(std::vector<void*>& kept) {
    if (!run.call.started) return false;
    for (size_t outputs = graph_.below(3) + strays_; alive.size() > outputs;) free(0);
    kept.insert(kept.end(), alive.begin(), alive.end());
    return run.end(!random_.one_in(10));
  }

 private:
  bool allocate(size_t size, bool scratch) {
    void* pointer = run.allocate(size, scratch);
    if (pointer) alive.push_back(pointer);
    return pointer;
  }

  void free(size_t index) {
    run.free(alive[index]);
    alive.erase(alive.begin() + index);
  }

  Random graph_;
  Random& random_;
  bool strays_;
  int steps_ = 0;
};

void drop_all_but(size_t count, std::vector<void*>& kept, Rig& rig, Random& random) {
  for (; kept.size() > count; kept.pop_back()) {
    std::swap(kept[random.below(kept.size())], kept.back());
    rig.drop(kept.back());
  }
}

// Two sessions on a GPU. A third of the seeds have each kind of limit.
struct Scene : Rig {
  std::shared_ptr<Model> models[2];

  explicit Scene(Random& random) {
    auto sometimes = [&] { return random.one_in(3) ? (8 + random.below(200)) * kMiB : 1 << 30; };
    driver.capacity = sometimes();
    gpu.supply.process.limit = sometimes();
    for (auto& session : models) session = model(sometimes());
    models[0]->account->has_booking = random.one_in(2);
    models[1]->account->sharing = {4 * kMiB, 0.1, [] { return 2 * kMiB; }};
  }

  void check_books() {
    CHECK(driver.peak <= gpu.supply.process.limit && driver.held == gpu.supply.process.booked);
    CHECK(driver.held == models[0]->account->held + models[1]->account->held);
    for (auto& session : models) CHECK(session->account->peak <= session->account->budget.limit);
  }
};

}  // namespace

// One thread makes the steps of four runs in a random order, so a seed always does the same.
TEST(interleaved_runs_keep_every_rule) {
  size_t trusted = 0, refused = 0, with_slab = 0;
  for (size_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    Scene scene(random);
    std::unique_ptr<Program> programs[4];
    std::vector<void*> kept;
    for (int step = 0; step < 4000; ++step) {
      auto& program = programs[random.below(1 + seed % 4)];
      if (!program) {
        size_t session = random.below(2);
        auto& model = scene.models[session];
        if (model->failure) model = scene.model(model->account);
        program = std::make_unique<Program>(scene, model, 2 * seed + session, random, false);
      } else if (!program->step()) {
        with_slab += program->run.call.slab != nullptr;
        ++(program->finish(kept) ? trusted : refused);
        program.reset();
        drop_all_but(random.below(6), kept, scene, random);
      }
      if (random.one_in(500)) scene.gpu.trim(*scene.models[random.below(2)]->account);
      scene.check_books();
    }
    for (auto& program : programs)
      if (program) program->finish(kept);
    drop_all_but(0, kept, scene, random);
  }
  CHECK(trusted > 1000 && refused > 100 && with_slab > 500);
}

TEST(threads_keep_every_rule) {
  for (size_t seed = 0; seed < 8; ++seed) {
    Random random(seed);
    Scene scene(random);
    scene.driver.has_threads = true;
    auto work = [&](size_t thread) {
      Random own(100 * seed + thread);
      std::vector<void*> kept;
      for (int count = 0; count < 40; ++count) {
        size_t session = own.below(2);
        Lock lock;
        auto& latest = scene.models[session];
        auto model = latest = latest->failure ? scene.model(latest->account) : latest;
        lock.unlock();
        Program program(scene, model, 2 * seed + session, own, true);
        while (program.step())
          if (own.one_in(16)) std::this_thread::yield();
        program.finish(kept);
        drop_all_but(count < 39 ? own.below(3) : 0, kept, scene, own);
        if (own.one_in(20)) scene.gpu.trim(*model->account);
      }
    };
    std::vector<std::thread> threads;
    for (size_t thread = 0; thread < 4; ++thread) threads.emplace_back(work, thread);
    for (auto& thread : threads) thread.join();
    scene.check_books();
  }
}

TEST(a_failure_of_any_driver_call_leaks_nothing) {
  for (size_t failing = 1; failing <= 100; ++failing) {
    Random random(0);
    Rig rig;
    rig.driver.failing_call = failing;
    if (failing % 2) rig.driver.failure = 900;
    auto model = rig.model();
    std::vector<void*> kept;
    for (size_t network = 0; rig.driver.calls < failing + 10; ++network) {
      if (model->failure) model = rig.model(model->account);
      Program program(rig, model, network, random, false);
      while (program.step()) continue;
      CHECK(program.finish(kept) == !model->failure);
    }
    drop_all_but(0, kept, rig, random);
  }
}

TEST(a_run_that_is_repeated_stops_calling_the_driver) {
  for (size_t network = 0; network < 300; ++network) {
    Rig rig;
    auto model = rig.model();
    if (network % 2) model->account->sharing = {kUnlimited, 1, [] { return 0; }};  // all headroom
    size_t calls = 0;
    std::vector<void*> outputs;
    for (int repeat = 0; repeat < 8; ++repeat) {
      if (repeat == 5) calls = rig.driver.calls;
      Random graph(network);
      Run run(rig, model);
      std::vector<void*> alive;
      for (int step = 0; step < 40; ++step) {
        alive.push_back(run.allocate(1 + graph.below(kMiB << graph.below(1 + network % 5))));
        while (alive.size() > 1 && graph.one_in(2)) {
          std::swap(alive[graph.below(alive.size())], alive.back());
          run.free(alive.back());
          alive.pop_back();
        }
      }
      for (; alive.size() > network % 3; alive.pop_back()) run.free(alive.back());
      run.end();
      for (void* output : std::exchange(outputs, alive)) rig.drop(output);
    }
    CHECK(rig.driver.calls == calls);
    for (void* output : outputs) rig.drop(output);
  }
}

TEST(a_layout_keeps_apart_all_tensors_that_are_alive_together) {
  for (size_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    Layout layout;
    auto& tensors = layout.tensors;
    tensors.resize(50);
    for (size_t index = 0; index < tensors.size(); ++index) {
      tensors[index].size = 256 * (1 + random.below(8));
      tensors[index].freed_at = index + 1 + random.below(10);
    }
    layout.arrange();
    for (size_t index = 0; index < tensors.size(); ++index) {
      auto& a = tensors[index];
      CHECK(a.offset + a.size <= layout.size);
      for (size_t later = index + 1; later < std::min(a.freed_at, tensors.size()); ++later) {
        auto& b = tensors[later];
        CHECK(a.offset + a.size <= b.offset || b.offset + b.size <= a.offset);
      }
    }
  }
}
