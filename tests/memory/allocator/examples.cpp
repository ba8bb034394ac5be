// Each rule of the pool, in the smallest case that shows it.
#include <utility>

#include "memory/library_memory.h"
#include "rig.h"

constexpr size_t kSmallAndLarge[] = {1000, 8 * kMiB};

TEST(freed_memory_goes_to_the_same_run_at_once_and_to_others_when_it_has_ended) {
  for (size_t size : kSmallAndLarge) {
    Rig rig;
    auto model = rig.model();
    Run first(rig, model), second(rig, model);
    void* pointer = first.allocate(size);
    first.free(pointer);
    CHECK(first.allocate(size) == pointer);
    first.free(pointer);
    CHECK(second.chain({size}));  // the driver checks where it goes
    first.end();
    second.end();
    size_t calls = rig.driver.calls;
    CHECK(Run(rig, model, {2}).chain({size}) && rig.driver.calls == calls);
  }
}

TEST(a_tensor_that_a_kernel_kept_waits_for_every_run_of_its_model) {
  for (size_t size : kSmallAndLarge) {
    Rig rig;
    auto model = rig.model();
    void* kept = Run(rig, model).allocate(size);
    Run user(rig, model);
    Run(rig, model).free(kept, {user.call.id});
    CHECK(Run(rig, model, {2}).chain({size, size}));
  }
}

TEST(a_run_that_was_not_synchronised_is_waited_for) {
  for (bool can_synchronize : {true, false}) {
    Rig rig;
    rig.driver.can_synchronize = can_synchronize;
    auto model = rig.model();
    for (int repeat = 0; repeat < 3; ++repeat) {
      Run run(rig, model);
      CHECK(run.chain({8 * kMiB, 1000}));
      run.end(false);
    }
  }
}

TEST(runs_that_a_recorded_one_covers_do_not_call_the_driver) {
  Rig rig;
  auto model = rig.model();
  auto run = [&](int64_t batch) {
    size_t unit = batch * kMiB;
    CHECK(Run(rig, model, {batch}).chain({unit, 4 * unit, 100, 3 * unit, 2 * unit, unit}));
  };
  run(100);
  run(100);
  size_t calls = rig.driver.calls;
  for (int64_t batch = 2; batch <= 100; ++batch) run(batch);
  CHECK(rig.driver.calls == calls);
  CHECK(rig.driver.peak <= 1.05 * 500 * kMiB);
}

TEST(a_workspace_that_comes_and_goes_does_not_spoil_a_layout) {
  Rig rig;
  auto model = rig.model();
  for (int repeat = 0; repeat < 4; ++repeat) {
    Run run(rig, model);
    void* input = run.allocate(10 * kMiB);
    void* output = run.allocate(100 * kMiB);
    if (repeat % 2) run.free(run.allocate(1000));
    run.free(input);
    void* last = run.allocate(50 * kMiB);
    run.free(output);
    run.free(last);
    CHECK(repeat < 2 || run.call.slab->size == rig.driver.held);
  }
  CHECK(rig.driver.peak <= 1.05 * 150 * kMiB);
}

TEST(the_parts_of_a_growing_cache_share_blocks) {
  Rig rig;
  auto model = rig.model();
  std::vector<void*> cache;
  constexpr size_t kToken = 12 * 1024, kParts = 24;  // a part ends at a little over two pages
  for (int64_t length = 1; length <= 350; ++length) {
    Run run(rig, model, {length});
    std::vector<void*> longer;
    while (longer.size() < kParts) longer.push_back(run.allocate(length * kToken));
    run.end();
    for (void* part : std::exchange(cache, longer)) rig.drop(part);
  }
  CHECK(rig.driver.peak <= 1.1 * 2 * kParts * 350 * kToken);
  for (void* part : cache) rig.drop(part);
}

TEST(a_small_run_does_not_raise_the_peak_with_a_large_slab) {
  Rig rig;
  auto model = rig.model();
  CHECK(Run(rig, model, {100}).chain({100 * kMiB}));
  void* output = Run(rig, rig.model()).allocate(50 * kMiB);
  CHECK(Run(rig, model, {10}).chain({10 * kMiB}));
  CHECK(rig.driver.peak <= 1.05 * 100 * kMiB);
  rig.drop(output);
}

TEST(weights_are_packed) {
  Rig rig;
  constexpr size_t kWeight = 1100 * 1024, kCount = 96;  // HIP would take a page for each
  std::vector<void*> weights;
  Run load(rig, rig.model(), {}, Call::kLoad);
  load.call.expected_weights = kWeight * kCount;
  while (weights.size() < kCount) weights.push_back(load.allocate(kWeight));
  load.end();
  CHECK(rig.driver.peak <= 1.05 * kWeight * kCount);
  for (void* weight : weights) rig.drop(weight);
}

TEST(each_limit_takes_idle_blocks_back_before_it_refuses) {
  for (auto cause : {Refusal::kSessionLimit, Refusal::kProcessLimit, Refusal::kGpuFull}) {
    Rig rig;
    auto model = rig.model(cause == Refusal::kSessionLimit ? 64 * kMiB : kUnlimited);
    if (cause == Refusal::kProcessLimit) rig.gpu.supply.process.limit = 64 * kMiB;
    if (cause == Refusal::kGpuFull) rig.driver.capacity = 64 * kMiB;
    auto earlier = cause == Refusal::kSessionLimit ? model : rig.model();
    CHECK(Run(rig, earlier, {1}).chain({20 * kMiB, 30 * kMiB}));
    CHECK(Run(rig, model, {2}).chain({64 * kMiB}));

    Run bystander(rig, model), refused(rig, model, {3});
    CHECK(!refused.chain({40 * kMiB, 26 * kMiB}));
    CHECK(model->failure->cause == cause && model->failure->requested == 26 * kMiB);
    CHECK(!bystander.allocate(1) && !refused.end() && !bystander.end());
    CHECK(!Run(rig, model).call.started);
    CHECK(rig.driver.peak == 64 * kMiB);
  }
}

TEST(the_headroom_takes_idle_blocks_and_spares_back_but_refuses_nothing) {
  Rig rig;
  rig.driver.capacity = 100 * kMiB;
  auto model = rig.model(), other = rig.model();
  model->account->sharing = {kUnlimited, 0.1, [] { return 0; }};
  CHECK(Run(rig, other).chain({100 * kMiB}));  // the pool may now grow this large again
  CHECK(Run(rig, rig.model()).chain({6 * kMiB}));
  auto spare = std::make_shared<int>();
  std::weak_ptr<int> watched = spare;
  rig.gpu.supply.spares.touch(*other->account, std::move(spare), {}, false);

  Run run(rig, model, {1}, Call::kRun, false, true);  // an exclusive run takes no slack
  void* first = run.allocate(80 * kMiB);
  CHECK(rig.driver.held == 86 * kMiB);
  void* second = run.allocate(10 * kMiB);
  CHECK(rig.driver.held == 90 * kMiB && !watched.expired());
  void* third = run.allocate(10 * kMiB);
  CHECK(rig.driver.held == 100 * kMiB && watched.expired());
  for (void* pointer : {first, second, third}) run.free(pointer);
}

TEST(an_absurd_size_is_refused) {
  Rig rig;
  for (size_t size : {SIZE_MAX, SIZE_MAX / 2, size_t{1} << 50})
    for (auto kind : {Call::kRun, Call::kLoad})
      CHECK(!Run(rig, rig.model(), {1}, kind).allocate(size));
}

TEST(another_error_of_the_driver_is_no_shortage) {
  Rig rig;
  rig.driver.failing_call = 1;
  rig.driver.failure = 900;
  auto model = rig.model();
  CHECK(!Run(rig, model).allocate(8 * kMiB) && !model->failure);
  CHECK(Run(rig, model).chain({8 * kMiB}));
}

TEST(an_output_outlives_its_session_and_then_goes_back) {
  Rig rig;
  auto model = rig.model();
  void* output = Run(rig, model).allocate(8 * kMiB);
  rig.gpu.trim(*model->account, true);
  size_t calls = rig.driver.calls;
  CHECK(rig.drop(output) && rig.driver.calls == calls && rig.driver.held == 8 * kMiB);
  rig.gpu.sweep();
  CHECK(rig.driver.held == 0);
}

TEST(a_library_is_held_to_the_limit_in_whole_pages) {
  Rig rig;
  auto model = rig.model(8 * kMiB);
  Run run(rig, model);
  CHECK(run.chain({8 * kMiB}));
  void* pointer = nullptr;
  Lock lock;
  auto allocate = [&](size_t size) {
    return library_memory.allocate(lock, run.call, &pointer, size, [&] {
      return rig.driver.allocate(&pointer, round_up(size, kPage));
    });
  };
  CHECK(allocate(8 * kMiB + 1) == ortrocm::hip_api::kOutOfMemory);
  CHECK(allocate(5 * kMiB) == ortrocm::hip_api::kSuccess);
  CHECK(model->account->held == 6 * kMiB && rig.driver.held == 6 * kMiB);
  library_memory.free(lock, pointer, [&] { return rig.driver.free(pointer), 0; });
}

TEST(few_shapes_are_remembered) {
  Rig rig;
  auto model = rig.model();
  for (int64_t width = 1; width < 500; ++width)  // none covers another
    CHECK(Run(rig, model, {width, 500 - width}).chain({1000}));
  CHECK(model->account->layouts.count() == Layouts::kMostLayouts);
}

TEST(the_largest_shape_is_the_last_to_be_forgotten) {
  Rig rig;
  auto model = rig.model();
  Shape largest{0, {500, 500}};
  CHECK(Run(rig, model, largest.dimensions).chain({100 * kMiB}));
  for (int64_t width = 1; width < 500; ++width) {
    Layout small;
    small.shape = {0, {width, 500 - width}};
    model->account->layouts.add(small, nullptr);
  }
  CHECK(model->account->layouts.covering(largest));
}

TEST(a_long_loop_is_not_remembered) {
  Rig rig;
  auto model = rig.model();
  Run run(rig, model);
  CHECK(run.chain(std::vector<size_t>(Layout::kMostTensors + 1000, 1000)));
  CHECK(run.call.record.tensors.size() <= Layout::kMostTensors);
  run.end();
  CHECK(model->account->layouts.count() == 0);
}

// Laying them out would take time and memory in the square of their number, under the lock.
TEST(a_loop_that_gathers_thousands_of_tensors_is_not_remembered) {
  Rig rig;
  auto model = rig.model();
  Run run(rig, model);
  std::vector<void*> gathered;
  while (gathered.size() < 5000) gathered.push_back(run.allocate(100'000));
  for (void* pointer : gathered) run.free(pointer);
  run.end();
  CHECK(model->account->layouts.count() == 0);
}
