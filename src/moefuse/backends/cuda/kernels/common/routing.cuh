// Top-k routing: one warp finds one token's experts and weights. Lane l holds the values of experts l, l + 32, ...
#include "common/arguments.cuh"

constexpr int PER_LANE = ceil_div(EXPERTS, 32);
constexpr int EXCLUDED = -2147483647 - 1;  // It ranks below every key.
constexpr float LOWEST = -3.4028234663852886e38f;

enum class Scoring { softmax, sigmoid, sqrt_softplus };

// Returns a key that sorts as the float does, with NaN last: a warp reduces integers in one instruction.
inline int key_of(float value) {
  const int bits = __float_as_int(fmaxf(value, LOWEST) + 0.0f);  // Adding zero turns -0 into 0.
  return bits ^ (bits >> 31 & 0x7FFFFFFF);
}
inline float value_of(int key) { return __int_as_float(key ^ (key >> 31 & 0x7FFFFFFF)); }

// Reduces `value(i)` over a lane's experts as a tree, which hides the instructions' latency.
template <int FIRST = 0, int END = PER_LANE, class Value, class Combine> auto fold(Value value, Combine combine) {
  constexpr int MIDDLE = (FIRST + END) / 2;
  if constexpr (END - FIRST == 1) return value(FIRST);
  else return combine(fold<FIRST, MIDDLE>(value, combine), fold<MIDDLE, END>(value, combine));
}
template <class Value> int warp_max(Value value) {
  return __reduce_max_sync(WHOLE_WARP, fold(value, [](int a, int b) { return max(a, b); }));
}
inline int expert_at(int i) { return 32 * i + lane_id(); }

// Returns the lowest expert whose key is `best`.
template <class Key> int first_with(Key key, int best) {
  return -warp_max([&](int i) { return key(i) == best ? -expert_at(i) : EXCLUDED; });
}

// Returns this lane's rank among the first `lanes`, best first, with ties going to the lower lane.
inline int place_of(int key, int lanes) {
  int ahead = 0;
#pragma unroll 8
  for (int other = 0; other < lanes; other++) {
    const int theirs = __shfl_sync(WHOLE_WARP, key, other);
    ahead += other < lane_id() ? theirs >= key : theirs > key;
  }
  return ahead;
}

constexpr bool SOFTMAX = Scoring::SCORING == Scoring::softmax;

inline float exact_sigmoid(float z) { return __fdividef(1, 1 + expf(-z)); }

// Turns one token's logits into scores. For a softmax it needs all of them first.
struct Scorer {
  float top = 0, inverse = 1;

  Scorer(const float (&logits)[PER_LANE]) {
    if constexpr (SOFTMAX) {
      const auto add = [](float a, float b) { return a + b; };
      top = value_of(warp_max([&](int i) { return expert_at(i) < EXPERTS ? key_of(logits[i]) : EXCLUDED; }));
      if constexpr (RENORMALIZE && !given<SelectionBias> && !BEST_TWO) {  // The divisor cancels, unless it is NaN.
        if (__any_sync(WHOLE_WARP, isnan(fold([&](int i) { return logits[i]; }, add)))) inverse = __int_as_float(-1);
      } else {
        inverse = __fdividef(
            1, sum_of_lanes(fold([&](int i) { return expert_at(i) < EXPERTS ? expf(logits[i] - top) : 0; }, add)));
      }
    }
  }
  float operator()(float z) const {
    static_assert(SOFTMAX || Scoring::SCORING == Scoring::sigmoid || Scoring::SCORING == Scoring::sqrt_softplus);
    if constexpr (SOFTMAX) return expf(z - top) * inverse;
    else if constexpr (Scoring::SCORING == Scoring::sigmoid) return exact_sigmoid(z);
    else return sqrtf(z > 20 ? z : log1pf(expf(z)));
  }
};

template <class Score> void exclude_losing_groups(int (&keys)[PER_LANE], Score score) {
  constexpr int SIZE = EXPERTS / GROUPS;
  int own = EXCLUDED;  // Lane g ranks group g.
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const auto member = [&](int i) {
      const int key = BEST_TWO && !given<SelectionBias> ? key_of(score(i)) : keys[i];
      const bool possible = 32 * i < (group + 1) * SIZE && 32 * (i + 1) > group * SIZE;
      return possible && expert_at(i) / SIZE == group ? key : EXCLUDED;
    };
    int merit = warp_max(member);
    if constexpr (BEST_TWO) {
      const int best = first_with(member, merit);
      const int second = warp_max([&](int i) { return expert_at(i) == best ? EXCLUDED : member(i); });
      merit = key_of(value_of(merit) + value_of(second));
    }
    if (lane_id() == group) own = merit;
  }
  const u32 winners = __ballot_sync(WHOLE_WARP, place_of(own, GROUPS) < TOP_GROUPS);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    if (expert_at(i) < EXPERTS && !(winners >> expert_at(i) / SIZE & 1)) keys[i] = EXCLUDED;
}

// Lane j gets the expert with the j-th best key, by TOP_K passes over all keys.
inline int best_by_passes(int (&keys)[PER_LANE]) {
  int mine = 0;
#pragma unroll 1
  for (int turn = 0; turn < TOP_K; turn++) {
    const auto key = [&](int i) { return keys[i]; };
    const int best = first_with(key, warp_max(key));
    if (lane_id() == turn) mine = best;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) keys[i] = expert_at(i) == best ? EXCLUDED : keys[i];
  }
  return mine;
}

// This gives the same, and is quicker for many experts. No winner is worse than the TOP_K-th best of the lanes' maxima,
// and unless many keys tie, few others are that good: one lane can take each.
inline int best_by_shortlist(int (&keys)[PER_LANE]) {
  __shared__ int2 shortlists[WARPS][32];
  int2* const shortlist = shortlists[warp_id()];
  const int lane = lane_id(), own = fold([&](int i) { return keys[i]; }, [](int a, int b) { return max(a, b); });
  const int bar = __reduce_min_sync(WHOLE_WARP, place_of(own, 32) < TOP_K ? own : ~EXCLUDED);
  int count = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const u32 passing = __ballot_sync(WHOLE_WARP, keys[i] >= bar);
    const int place = count + __popc(passing & (1u << lane) - 1);
    if (keys[i] >= bar && place < 32) shortlist[place] = {keys[i], expert_at(i)};
    count += __popc(passing);
  }
  if (count > 32) return best_by_passes(keys);
  __syncwarp();
  const int2 entry = lane < count ? shortlist[lane] : int2{EXCLUDED, 0};
  const int place = place_of(entry.x, (count + 7) / 8 * 8);
  __syncwarp();
  if (lane < count) shortlist[place].y = entry.y;
  __syncwarp();
  return lane < TOP_K ? shortlist[lane].y : 0;
}

struct Choice {
  int expert;
  float weight;
};

// Lane j gets the j-th best expert.
inline int best_experts(const Arguments& a, const float (&logits)[PER_LANE], const Scorer& score) {
  int keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    if (expert_at(i) >= EXPERTS) keys[i] = EXCLUDED;
    else if (!given<SelectionBias>) keys[i] = key_of(logits[i]);
    else keys[i] = key_of((BIAS_ON_LOGITS ? logits[i] : score(logits[i])) + load_float(a.selection_bias, expert_at(i)));
  }
  if constexpr (GROUPS > 1) exclude_losing_groups(keys, [&](int i) { return score(logits[i]); });
  if constexpr (PER_LANE * TOP_K > 16) return best_by_shortlist(keys);
  else return best_by_passes(keys);
}

template <class Id, class Mapped> int local_expert(const Id* ids, const Mapped* expert_map, int slot) {
  i64 id = -1;
  if constexpr (given<Id>) id = ids[slot];
  if constexpr (given<Mapped>) id = id >= 0 && id < MAPPED_EXPERTS ? expert_map[id] : -1;
  return id >= 0 && id < EXPERTS ? id : -1;
}

// Lane j gets the token's j-th choice. A replayed id that is out of range becomes -1, and weighs nothing.
inline Choice choose(const Arguments& a, int token, const float (&logits)[PER_LANE]) {
  const Scorer score(logits);
  Choice mine = {};
  if constexpr (!given<ReplayedId>) mine.expert = best_experts(a, logits, score);
  else if (lane_id() < TOP_K) mine.expert = local_expert(a.replayed_ids, a.expert_map, token * TOP_K + lane_id());
  float logit = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const float offered = __shfl_sync(WHOLE_WARP, logits[i], mine.expert);
    if (mine.expert / 32 == i) logit = offered;
  }
  if (lane_id() < TOP_K && (!given<ReplayedId> || mine.expert >= 0)) mine.weight = score(logit);
  if constexpr (RENORMALIZE) {
    const float total = sum_of_lanes(mine.weight);
    mine.weight = total == 0 ? 0 : mine.weight / total;
  }
  mine.weight *= SCALE;
  return mine;
}

inline Choice route(const Arguments& a, int token, float* shared_scores, bool keeps) {
  constexpr int WORDS = ceil_div(LOGITS, 32), SPLITS_AT_ONCE = WORDS <= 5 ? 8 : WORDS <= 9 ? 4 : 2;
  const int splits = FEW_TOKENS ? FEW_SPLITS : a.splits, lane = lane_id();
  const float* partial = a.partial_logits + i64(token) * splits * LOGITS;
  float sums[WORDS] = {}, logits[PER_LANE];
#pragma unroll SPLITS_AT_ONCE
  for (int split = 0; split < splits; split++)
#pragma unroll
    for (int i = 0; i < WORDS; i++)
      if (expert_at(i) < LOGITS) sums[i] += __ldcg(partial + split * LOGITS + expert_at(i));
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    logits[i] = expert_at(i) >= EXPERTS ? 0
                : given<RouterBias>     ? sums[i] + load_float(a.router_bias, expert_at(i))
                                        : sums[i];
  if (given<SharedGate> && lane == EXPERTS % 32) shared_scores[token] = exact_sigmoid(sums[WORDS - 1]);
  const Choice mine = choose(a, token, logits);
  if (!keeps) return mine;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    if (expert_at(i) < EXPERTS) a.kept_logits[i64(token) * EXPERTS + expert_at(i)] = logits[i];
  if (lane < TOP_K) {
    a.kept_ids[token * TOP_K + lane] = mine.expert;
    a.kept_weights[token * TOP_K + lane] = mine.weight;
  }
  return mine;
}

// Writes the token's slots into `tables`, from the router or as given. Returns lane j's expert, or -1.
inline int assign_slots(const Arguments& a, const Tables& tables, int token, bool reports) {
  const int slot = token * TOP_K + lane_id();
  Choice mine;
  if constexpr (ROUTES) mine = route(a, token, tables.shared_scores, reports && a.kept_logits);
  if (lane_id() >= TOP_K) return -1;
  if constexpr (!ROUTES) mine = {local_expert(a.given_ids, a.expert_map, slot), load_float(a.given_weights, slot)};
  tables.experts[slot] = mine.expert;
  tables.weights[slot] = mine.weight;
  return mine.expert;
}
