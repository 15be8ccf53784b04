// Threads draw a grouped GEMM's tasks from one atomic counter. Which thread computes an output changes no bit.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels.h"

namespace moefuse {

// A group's rows meet the same weights. A row is a slot's place when slots are sorted by expert.
struct Group {
  Size which;  // This says which of a call's matrices they meet.
  Size expert, first_row, rows;
};

// In a task, one thread computes a group's outputs from `first` on.
struct Task {
  const Group* group = nullptr;
  Size first = 0, count = 0;
};

class Tasks {
 public:
  // Nothing later allocates, since an exception cannot leave a parallel region.
  explicit Tasks(Size most_groups) { groups.reserve(most_groups), ends.reserve(most_groups); }

  // Adds the rows in even groups of at most `most_rows`, each with that many outputs.
  void add(Group all, Size most_rows, Size outputs) {
    for (Size pieces = (all.rows + most_rows - 1) / most_rows; pieces > 0; --pieces) {
      const Size rows = all.rows / pieces;
      groups.push_back({{all.which, all.expert, all.first_row, rows}, outputs});
      ends.push_back((ends.empty() ? 0 : ends.back()) + (outputs + kColumnUnit - 1) / kColumnUnit);
      all.first_row += rows, all.rows -= rows;
    }
  }

  // Tasks start long, which reads memory best, and shrink so that all threads end together. The last has no group.
  Task take(Size fewest_columns, Size most_columns, Size threads) {
    const Size total = ends.empty() ? 0 : ends.back();
    for (Size unit = taken.load(std::memory_order_relaxed); unit < total;) {
      const Size index = std::upper_bound(ends.begin(), ends.end(), unit) - ends.begin();
      const Size units =
          std::min(std::max((total - unit) / (2 * threads), fewest_columns / kColumnUnit), most_columns / kColumnUnit);
      const Size end = std::min(unit + units, ends[index]);
      if (!taken.compare_exchange_weak(unit, end, std::memory_order_relaxed)) continue;
      const Size first = (unit - (index ? ends[index - 1] : 0)) * kColumnUnit;
      return {&groups[index].group, first, std::min((end - unit) * kColumnUnit, groups[index].outputs - first)};
    }
    return {};
  }

 private:
  struct Entry {
    Group group;
    Size outputs;
  };
  std::vector<Entry> groups;
  std::vector<Size> ends;  // Each group's units of kColumnUnit outputs end there, counted over all groups.
  alignas(64) std::atomic<Size> taken{0};
};

}  // namespace moefuse
