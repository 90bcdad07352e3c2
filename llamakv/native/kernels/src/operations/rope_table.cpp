#include "rope_table.h"

#include <algorithm>
#include <cmath>

namespace llamakv {
namespace {

constexpr double kTurn = 2 * M_PI;

// A token of an image has a position on each of four axes, and `sections` deals them to the pairs.
int axis_of(int pair, const RopeParams& params) {
    if (params.mode != kRopeSections && params.mode != kRopeInterleaved) return 0;
    const int32_t* sections = params.sections;
    int place = pair % (sections[0] + sections[1] + sections[2] + sections[3]), axis = 0;
    if (params.mode == kRopeInterleaved) return place / 3 < sections[place % 3] ? place % 3 : 3;
    while (place >= sections[axis]) place -= sections[axis++];
    return axis;
}

// YaRN (Peng et al., 2023) stretches only the pairs that turn few times in the trained context.
// This is 1 for a pair that it leaves as it is, and falls to 0 for one that it stretches in full.
double unstretched_share(int pair, const RopeParams& params) {
    if (params.yarn == 0) return 0;
    auto pair_with = [&](double turns) {
        return params.size / 2 * std::log(params.trained_context / (turns * kTurn)) /
               std::log(params.base);
    };
    const double fast = pair_with(params.fast_turns), slow = pair_with(params.slow_turns);
    const double first = std::max(0.0, params.unrounded ? fast : std::floor(fast));
    const double last = std::min(params.size - 1.0, params.unrounded ? slow : std::ceil(slow));
    return params.yarn * (1 - std::clamp((pair - first) / std::max(last - first, 1e-3), 0.0, 1.0));
}

}  // namespace

RopeTable::Settings RopeTable::settings_of(const Tensor& node) {
    const Tensor* divisors = node.src[kRopeDivisors];
    return {params_of<RopeParams>(&node), node.src[kRopePositions]->at<int32_t>(0),
            divisors ? divisors->at<float>(0) : nullptr, node.ne[2]};
}

bool RopeTable::suits(const Tensor& node) const {
    const Settings other = settings_of(node);
    static_assert(sizeof other == sizeof(RopeParams) + 24, "It has no padding.");
    return !std::memcmp(&other, &settings_, sizeof other);
}

void RopeTable::reset(const Tensor& node) {
    settings_ = settings_of(node);
    filled_ = false;
    const RopeParams& params = settings_.params;
    lines_.resize(
        std::max<size_t>(lines_.size(), settings_.tokens * job(node).token_floats() / 16));
    pairs_.resize(params.size / 2);
    // It is rounded as in llama.cpp, whose keys a cache may hold. The rest is in doubles, since a
    // float has an angle only to a hundredth by position 100,000.
    const float ratio = std::pow(params.base, -2.0f / params.size);
    double frequency = 1;
    for (int i = 0; i < params.size / 2; i++, frequency *= ratio) {
        const double scale = params.scale + (1.0 - params.scale) * unstretched_share(i, params);
        const float divisor = settings_.divisors ? settings_.divisors[i] : 1;
        pairs_[i] = {frequency * scale / divisor, axis_of(i, params)};
    }
    magnitude_ = params.magnitude * (params.yarn == 0 ? 1 : 1 - std::log(params.scale) / 10);
}

RopeJob RopeTable::job(const Tensor& node) const {
    const RopeParams& params = settings_.params;
    return {&node, reinterpret_cast<const float*>(lines_.data()), params.first, params.size,
            params.mode == kRopeNeighbours};
}

void RopeTable::fill(const Worker& worker) {
    if (filled_) return;
    const bool neighbours = settings_.params.mode == kRopeNeighbours;
    const size_t width = pairs_.size() * (neighbours ? 2 : 1);
    const Range mine = worker.share(settings_.tokens);
    for (int64_t token = mine.begin; token < mine.end; token++) {
        float* cosines = reinterpret_cast<float*>(lines_.data()) + token * 2 * width;
        float* sines = cosines + width;
        for (const auto [frequency, axis] : pairs_) {
            const double whole = settings_.positions[axis * settings_.tokens + token] * frequency;
            const float angle = whole - kTurn * std::floor(whole * (1 / kTurn));
            const float cosine = std::cos(angle) * magnitude_, sine = std::sin(angle) * magnitude_;
            if (neighbours) *cosines++ = cosine, *sines++ = -sine;
            *cosines++ = cosine, *sines++ = sine;
        }
    }
    worker.meet();
    if (worker.index == 0) filled_ = true;
}

}  // namespace llamakv
