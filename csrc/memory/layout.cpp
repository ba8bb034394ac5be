#include "layout.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "driver.h"

namespace ortrocm::memory {

bool Shape::covers(const Shape& other) const {
  return variant == other.variant &&
         std::equal(dimensions.begin(), dimensions.end(), other.dimensions.begin(),
                    other.dimensions.end(), std::greater_equal<>());
}

double Shape::distance(const Shape& other) const {
  if (variant != other.variant || dimensions.size() != other.dimensions.size()) return INFINITY;
  double sum = 0;
  for (size_t i = 0; i < dimensions.size(); ++i)
    sum += std::abs(std::log1p(dimensions[i]) - std::log1p(other.dimensions[i]));
  return sum;
}

// Largest first, each at the lowest offset that is clear for its lifetime.
void Layout::arrange() {
  if (arranged_) return;
  arranged_ = true;

  count_siblings();

  std::vector<std::vector<uint32_t>> contemporaries(tensors.size());
  std::vector<uint32_t> alive, order;
  for (uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].is_kept()) {
      kept += tensors[index].size;
      continue;
    }
    auto freed = [&](uint32_t other) { return tensors[other].freed_at <= index; };
    alive.erase(std::remove_if(alive.begin(), alive.end(), freed), alive.end());
    // Of each pair, only the one that is placed later needs to know of the other.
    for (uint32_t other : alive) {
      if (tensors[other].size >= tensors[index].size)
        contemporaries[index].push_back(other);
      else
        contemporaries[other].push_back(index);
    }
    alive.push_back(index);
    order.push_back(index);
  }

  std::stable_sort(order.begin(), order.end(),
                   [&](uint32_t a, uint32_t b) { return tensors[a].size > tensors[b].size; });
  for (uint32_t index : order) {
    Tensor& tensor = tensors[index];
    auto& placed = contemporaries[index];
    std::sort(placed.begin(), placed.end(),
              [&](uint32_t a, uint32_t b) { return tensors[a].offset < tensors[b].offset; });
    for (uint32_t other : placed) {
      if (tensors[other].offset >= tensor.end()) break;
      tensor.offset = std::max(tensor.offset, tensors[other].end());
    }
    size = std::max(size, tensor.end());
    largest = std::max(largest, tensor.size);
  }
}

void Layout::count_siblings() {
  std::map<std::pair<size_t, size_t>, uint32_t> counts;
  for (Tensor& tensor : tensors)
    if (tensor.size > kSmall) tensor.earlier_siblings = counts[{tensor.size, tensor.freed_at}]++;
  for (Tensor& tensor : tensors)
    if (tensor.size > kSmall) tensor.later_siblings = --counts[{tensor.size, tensor.freed_at}];
}

std::shared_ptr<Layout> Layouts::covering(const Shape& shape) {
  auto best = layouts_.end();
  for (auto layout = layouts_.begin(); layout != layouts_.end(); ++layout)
    if ((*layout)->shape.covers(shape) &&
        (best == layouts_.end() || (*layout)->peak < (*best)->peak))
      best = layout;
  if (best == layouts_.end()) return nullptr;
  std::rotate(best, best + 1, layouts_.end());
  layouts_.back()->arrange();
  return layouts_.back();
}

std::shared_ptr<Layout> Layouts::nearest(const Shape& shape) {
  std::shared_ptr<Layout> best;
  double least = INFINITY;
  for (const auto& layout : layouts_)
    if (double distance = layout->shape.distance(shape); distance < least)
      best = layout, least = distance;
  if (best) best->arrange();
  return best;
}

// The least recently used of those that another covers, since their shapes still get a slab.
Layouts::List::iterator Layouts::least_useful() {
  for (auto layout = layouts_.begin(); layout != layouts_.end(); ++layout)
    for (const auto& other : layouts_)
      if (other != *layout && other->shape.covers((*layout)->shape)) return layout;
  return layouts_.begin();
}

void Layouts::add(Layout record, const Layout* outgrown) {
  // A layout of under half the size stays, so that small runs need not take a large block each.
  auto needless = [&](const std::shared_ptr<Layout>& layout) {
    return layout.get() == outgrown ||
           (record.shape.covers(layout->shape) && layout->peak >= record.peak / 2);
  };
  layouts_.erase(std::remove_if(layouts_.begin(), layouts_.end(), needless), layouts_.end());
  if (layouts_.size() == kMostLayouts) layouts_.erase(least_useful());
  layouts_.push_back(std::make_shared<Layout>(std::move(record)));
}

}  // namespace ortrocm::memory
