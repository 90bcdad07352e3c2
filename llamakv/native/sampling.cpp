// Draw one token (top-k, top-p, min-p, temperature), and total a row of logits for its logprobs.
// sampling.py has the references, in numpy.
//
// Sorting a whole vocabulary would cost more than all of a step's Python, so top-p and min-p
// sort nothing. With top-k or min_keep, only the tokens near the best one are sorted.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

// Clang leaves undefined a constructor that only such functions call, and the library then does not
// load. The standard searches, such as std::count, call one.
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_ISA
#endif

namespace {

struct Chain {
    double temperature, top_p, min_p;
    int32_t top_k, min_keep;
};

struct Candidate {
    float gap;  // Its logit less the best one.
    int32_t id;

    // Without branches, for the loops that become vectors.
    bool beats(Candidate other) const {
        return (gap > other.gap) | ((gap == other.gap) & (id < other.id));
    }
};

constexpr Candidate kWorst{-INFINITY, INT32_MAX};
constexpr int32_t kNoWinner = -1, kNoMemory = -2;
// The loops below work on this many independent lanes, which compilers turn into vectors.
constexpr int kLanes = 64;

// NaN if any logit is.
FOR_EACH_ISA float maximum(const float* logits, int count) {
    float top[kLanes];
    int32_t invalid[kLanes] = {};
    std::fill_n(top, kLanes, -INFINITY);
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) {
        for (int lane = 0; lane < kLanes; lane++) {
            const float x = logits[at + lane];
            top[lane] = x > top[lane] ? x : top[lane];
            invalid[lane] |= x != x;
        }
    }
    for (int lane = 0; at + lane < count; lane++) {
        top[lane] = std::max(top[lane], logits[at + lane]);
        invalid[lane] |= std::isnan(logits[at + lane]);
    }
    for (int lane = 1; lane < kLanes; lane++) {
        top[0] = std::max(top[0], top[lane]);
        invalid[0] |= invalid[lane];
    }
    return invalid[0] ? NAN : top[0];
}

// e to a power that is not positive, within one part in a million.
inline float exp_of_gap(float gap) {
    int32_t bits;
    std::memcpy(&bits, &gap, 4);
    // Masks, because a comparison of floats would keep the caller's loop from being vectorized.
    const int32_t in_range = -((bits & 0x7fffffff) < 0x42a00000);  // Above -80.
    bits &= in_range;
    std::memcpy(&gap, &bits, 4);
    const int32_t twos = int32_t(gap * 1.44269504f - 0.5f);
    const float r = gap - float(twos) * 0.693147181f;
    const float power = 1 + r * (1 + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r / 720)))));
    bits = ((twos + 127) << 23) & in_range;
    float scale;
    std::memcpy(&scale, &bits, 4);
    return power * scale;
}

// No less than exp_of_gap, and up to 7% more: a float's bits are a straight line between powers of 2.
inline float rough_exp_of_gap(float gap) {
    uint32_t size;
    std::memcpy(&size, &gap, 4);
    size = std::min(size & 0x7fffffff, 0x42a00000u);  // At most 80.
    std::memcpy(&gap, &size, 4);
    const int32_t bits = (127 << 23) + 1024 - int32_t(gap * (1.44269504f * 0x1p23f));
    std::memcpy(&gap, &bits, 4);
    return gap;
}

// A token's weight at some temperature, if it beats `bound`, and otherwise none.
inline float weight_above(Candidate bound, Candidate token, float sharpness) {
    const float weight = exp_of_gap(token.gap * sharpness);
    int32_t bits;
    std::memcpy(&bits, &weight, 4);
    bits &= -int32_t(token.beats(bound));
    float kept;
    std::memcpy(&kept, &bits, 4);
    return kept;
}

// Of the tokens that beat `bound`.
FOR_EACH_ISA double mass(const float* logits, int count, float top, Candidate bound = kWorst) {
    auto weight = [&](int id) { return weight_above(bound, {logits[id] - top, id}, 1); };
    float sums[kLanes] = {};
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) {
        for (int lane = 0; lane < kLanes; lane++) sums[lane] += weight(at + lane);
    }
    double total = 0;
    for (; at < count; at++) total += weight(at);
    for (float sum : sums) total += sum;
    return total;
}

// The first position from `at` on whose logit is at least `floor`, or `count`.
FOR_EACH_ISA int next_at_least(const float* logits, int at, int count, float floor) {
    for (; at % kLanes && at < count; at++) {
        if (logits[at] >= floor) return at;
    }
    for (; at + kLanes <= count; at += kLanes) {
        int32_t found = 0;
        for (int lane = 0; lane < kLanes; lane++) found |= logits[at + lane] >= floor;
        if (found) break;
    }
    while (at < count && logits[at] < floor) at++;
    return at;
}

// A token's own random number under a key. The constants are those of MurmurHash3's finalizer.
inline uint32_t noise(uint32_t key, uint32_t id) {
    uint32_t x = key + id * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The winner has the most weight over an exponential variate, which is made from its noise.
struct Winner {
    uint32_t key;
    int32_t id = 0;
    double score = 0;

    // The variate is never below the uniform number that it is made from.
    bool may_lose_to(int32_t other, float weight) const {
        return weight > float(score) * 0x1p-24f * float(int32_t(noise(key, other) >> 8));
    }

    void offer(int32_t other, float weight) {
        if (!may_lose_to(other, weight)) return;
        const double theirs = weight / -std::log1p((noise(key, other) + 0.5) * -0x1p-32);
        if (theirs > score) id = other, score = theirs;
    }
};

// Draws among the tokens that beat `bound`. Few blocks have one that could win.
FOR_EACH_ISA int32_t draw_above(Candidate bound, const float* logits, int count, int best, float sharpness, uint32_t key) {
    const float top = logits[best];
    Winner winner{key};
    winner.offer(best, 1);
    auto weight = [&](int id) { return weight_above(bound, {logits[id] - top, id}, sharpness); };
    for (int at = 0; at < count; at += kLanes) {
        int32_t found = at + kLanes > count;
        if (!found) {
            for (int lane = 0; lane < kLanes; lane++) {
                found |= winner.may_lose_to(at + lane, rough_exp_of_gap((logits[at + lane] - top) * sharpness));
            }
        }
        for (int id = at; found && id < std::min(at + kLanes, count); id++) winner.offer(id, weight(id));
    }
    return winner.id;
}

// If the winner among more tokens passes top-p, it also wins among those that do. If it fails, so
// do all that are worse, and the draw is repeated without them.
int32_t draw_unsorted(const float* logits, int count, float top, const Chain& chain, uint32_t key) {
    const int best = next_at_least(logits, 0, count, top);
    const float sharpness = float(1 / chain.temperature);
    Candidate bound{chain.min_p > 0 ? float(std::log(chain.min_p)) : -INFINITY, INT32_MAX};
    for (double wanted = 0;;) {
        const int32_t id = draw_above(bound, logits, count, best, sharpness, key);
        if (id == best || chain.top_p >= 1) return id;
        if (!wanted) wanted = chain.top_p * mass(logits, count, top);
        bound = {logits[id] - top, id};
        if (mass(logits, count, top, bound) < wanted) return id;
    }
}

// The tokens that the filters leave, best first.
std::vector<Candidate> filter(const float* logits, int count, float top, const Chain& chain) {
    const size_t top_k = std::min(chain.top_k, count), min_keep = std::clamp(chain.min_keep, 1, count);
    const double floor = chain.min_p > 0 ? std::log(chain.min_p) : -INFINITY;
    double wanted = top_k || chain.top_p >= 1 ? INFINITY : chain.top_p * mass(logits, count, top);

    std::vector<Candidate> kept;
    for (float margin : {4.f, 7.f, 11.f, 16.f, 28.f, INFINITY}) {
        kept.clear();
        double held = 0;
        for (int at = 0; (at = next_at_least(logits, at, count, top - margin)) < count; at++) {
            kept.push_back({logits[at] - top, at});
            held += exp_of_gap(kept.back().gap);
        }
        const bool enough = kept.size() >= min_keep && (-margin <= floor || held >= wanted);
        if (top_k ? kept.size() >= top_k : enough) break;
    }
    std::sort(kept.begin(), kept.end(), [](Candidate a, Candidate b) { return a.beats(b); });
    if (top_k) kept.resize(top_k);
    if (top_k && chain.top_p < 1) {
        wanted = 0;
        for (const Candidate& candidate : kept) wanted += chain.top_p * exp_of_gap(candidate.gap);
    }
    size_t keep = 0;
    for (double held = 0; keep < kept.size(); held += exp_of_gap(kept[keep++].gap)) {
        if (keep >= min_keep && (held >= wanted || kept[keep].gap < floor)) break;
    }
    kept.resize(keep);
    return kept;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) double llamakv_log_total(const float* logits, int32_t count) {
    const float top = maximum(logits, count);
    return std::isfinite(top) ? top + std::log(mass(logits, count, top)) : top;
}

extern "C" __attribute__((visibility("default"))) int32_t llamakv_draw(
    const float* logits, int32_t count, const Chain* chain, uint32_t key) try {
    const float top = maximum(logits, count);
    if (!std::isfinite(top)) return kNoWinner;
    if (chain->temperature == 0) return next_at_least(logits, 0, count, top);
    const bool filters = chain->top_p < 1 || chain->min_p > 0;
    if (!chain->top_k && (chain->min_keep <= 1 || !filters)) return draw_unsorted(logits, count, top, *chain, key);
    const float sharpness = float(1 / chain->temperature);
    Winner winner{key};
    for (const Candidate& candidate : filter(logits, count, top, *chain)) {
        winner.offer(candidate.id, exp_of_gap(candidate.gap * sharpness));
    }
    return winner.id;
} catch (const std::bad_alloc&) {
    return kNoMemory;
}
