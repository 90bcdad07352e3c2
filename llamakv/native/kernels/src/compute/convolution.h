// The short causal convolution before a recurrent layer, over a matrix that has a row for each
// channel and a column for each token. Its input and its output have a row for each token.
#pragma once

#include "activation.h"

namespace llamakv::ISA {

// Calls function(sequence, channel) for this thread's vectors of channels. Callers work from copies
// of their tensors, whose fields no store can change, so that those stay in registers.
template <class Function>
INLINE void for_channels(int64_t channels, int64_t sequences, const Worker& worker,
                         Function function) {
    const Range mine = worker.share(channels / kLanes);
    for (int64_t sequence = 0; sequence < sequences; sequence++) {
        for (int64_t v = mine.begin; v < mine.end; v++) function(sequence, v * kLanes);
    }
}

// A step of one token has four columns, so a vector of channels fills four vectors.
template <int kPart>
INLINE void join_one(const float* before, Floats token, float* to) {
    constexpr int kFirst = kPart * kLanes / 4, kAt = smaller(3 * kFirst, 2 * kLanes);
    const auto pick = [](int i) {
        return i % 4 == 3 ? kLanes + kFirst + i / 4 : 3 * (kFirst + i / 4) + i % 4 - kAt;
    };
    store(to + kPart * kLanes, shuffle(load<Floats>(before + kAt), token, pick));
    if constexpr (kPart < 3) join_one<kPart + 1>(before, token, to);
}

template <int kPart>
INLINE void keep_three_of_four(const float* from, float* to) {
    // The last channel's fourth float may lie past the tensor's end.
    constexpr int kAt = kPart * kLanes, kNext = smaller(kAt + kLanes, 3 * kLanes - 1);
    const auto pick = [](int i) {
        const int source = (kAt + i) / 3 * 4 + (kAt + i) % 3;
        return source < kAt + kLanes ? source - kAt : source - kNext + kLanes;
    };
    store(to + kAt, shuffle(load<Floats>(from + kAt), load<Floats>(from + kNext), pick));
    if constexpr (kPart < 2) keep_three_of_four<kPart + 1>(from, to);
}

INLINE Floats convolve_one(const float* from, const float* taps) {
    auto part = [&](int i) {
        return load<Floats>(from + i * kLanes) * load<Floats>(taps + i * kLanes);
    };
    auto add_pairs = [](Floats a, Floats b) {
        return shuffle(a, b, [](int i) { return 2 * i; }) +
               shuffle(a, b, [](int i) { return 2 * i + 1; });
    };
    return add_pairs(add_pairs(part(0), part(1)), add_pairs(part(2), part(3)));
}

template <int kKept>
INLINE void copy_channels(const float* __restrict from, int64_t width, float* __restrict to) {
    for (int i = 0; i < kLanes; i++) {
        for (int c = 0; c < kKept; c++) to[i * kKept + c] = from[i * width + c];
    }
}

// Fetches the sequences' kept columns from their cache. Each thread takes the channels that it has
// in the nodes after this one, so that none passes between cores.
inline void gather_columns(const Tensor& node, int64_t kept, const Worker& worker) {
    const Range mine = worker.share(node.ne[0] / kept / kLanes);
    const int64_t first = mine.begin * kLanes * kept;
    for (int64_t row = 0; row < node.ne[1]; row++) {
        const float* from = node.src[0]->at<float>(node.src[1]->at<int32_t>(0)[row]);
        std::memcpy(node.at<float>(row) + first, from + first, 4 * mine.size() * kLanes * kept);
    }
}

// Saves the last columns for the next step.
inline void copy_columns(const Tensor& node, const Worker& worker) {
    const Tensor last = *node.src[0];
    float* const cache = node.at<float>(0);
    const int64_t kept = last.ne[0], channels = last.ne[1], width = last.nb[1] / sizeof(float);
    for_channels(channels, last.ne[2], worker, [&](int64_t sequence, int64_t channel) {
        const float* from = last.at<float>(channel, sequence);
        float* to = cache + (sequence * channels + channel) * kept;
        if (kept == 2) return copy_channels<2>(from, width, to);
        width == 4 ? keep_three_of_four<0>(from, to) : copy_channels<3>(from, width, to);
    });
}

// Appends the new tokens, which come transposed, to the columns that were kept.
inline void join_columns(const Tensor& joined, const Worker& worker) {
    const Tensor node = joined, kept = *node.src[0], fresh = *node.src[1];
    const int64_t old = kept.ne[0], tokens = fresh.ne[0], width = node.ne[0];
    if (old == 3 && tokens == 1) {
        return for_channels(node.ne[1], node.ne[2], worker, [&](int64_t sequence, int64_t channel) {
            const Floats token = load<Floats>(fresh.at<float>(channel, sequence));
            join_one<0>(kept.at<float>(channel, sequence), token,
                        node.at<float>(channel, sequence));
        });
    }
    for_channels(node.ne[1], node.ne[2], worker, [&](int64_t sequence, int64_t channel) {
        const float* before = kept.at<float>(channel, sequence);
        float* to = node.at<float>(channel, sequence);
        auto token = [&](int64_t t) { return fresh.at<char>(channel, sequence) + t * fresh.nb[0]; };
        for (int64_t t = 0; t < tokens; t += kLanes) {
            if (t) t = smaller(t, tokens - kLanes);  // The last square may overlap the one before.
            Ints square[kLanes];
            UNROLL
            for (int i = 0; i < kLanes; i++) {
                square[i] = t + i < tokens ? load<Ints>(token(t + i)) : Ints{};
                if (t + i < tokens) prefetch(token(t + i) + 128);
            }
            transpose(square);
            // A short row may spill into those after it, which are written later.
            UNROLL
            for (int i = 0; i < kLanes; i++) {
                const int64_t at = i * width + old + t;
                if (at + kLanes <= kLanes * width) {
                    store(to + at, square[i]);
                } else {
                    const Ints row = square[i];
                    for (int c = 0; c < tokens; c++) store(to + at + c, row[c]);
                }
            }
        }
        for (int64_t c = 0; c < old; c++) {
            UNROLL
            for (int i = 0; i < kLanes; i++) to[i * width + c] = before[i * old + c];
        }
    });
}

// With fewer tokens than lanes, vectors read into the next channels, so the last go without.
template <int kTaps>
void convolve_channels(const float* from, int64_t width, const float* taps, float* to,
                       int64_t stride, bool with_silu, bool last) {
    const int64_t tokens = width - kTaps + 1;
    int64_t t = 0;
    const bool on_vectors = tokens >= (last ? kLanes : 2);
    for (; on_vectors && t < tokens; t += kLanes) {
        if (t) t = smaller(t, tokens - kLanes);
        Ints square[kLanes];
        UNROLL
        for (int i = 0; i < kLanes; i++) {
            Floats sum{};
            UNROLL
            for (int k = 0; k < kTaps; k++) {
                sum += load<Floats>(from + i * width + t + k) * taps[i * kTaps + k];
            }
            prefetch(from + (i + kLanes) * width + t);
            square[i] = Ints(sum);
        }
        transpose(square);
        UNROLL
        for (int i = 0; i < kLanes; i++) {
            if (t + i >= tokens) continue;
            store(to + (t + i) * stride, with_silu ? silu(Floats(square[i])) : Floats(square[i]));
            prefetch(to + (t + i) * stride + 32);
        }
    }
    auto one_token = [&](int64_t t, auto width) {
        float sums[kLanes] = {};
        for (int i = 0; i < kLanes; i++) {
            for (int k = 0; k < kTaps; k++)
                sums[i] += from[i * width + t + k] * taps[i * kTaps + k];
        }
        store(to + t * stride, with_silu ? silu(load<Floats>(sums)) : load<Floats>(sums));
    };
    // With a constant width, the compiler vectorizes this.
    if (tokens == 1) return one_token(0, Count<kTaps>{});
    for (; t < tokens; t++) one_token(t, width);
}

inline void convolve(const ConvolutionJob& job, const Worker& worker) {
    const Tensor node = *job.node, input = *node.src[0], taps = *node.src[1];
    if (input.ne[0] == 4 && taps.ne[0] == 4) {
        return for_channels(node.ne[0], node.ne[2], worker, [&](int64_t sequence, int64_t channel) {
            prefetch(taps.at<float>(channel + 256));
            const Floats sum =
                convolve_one(input.at<float>(channel, sequence), taps.at<float>(channel));
            store(node.at<float>(0, sequence) + channel, job.silu ? silu(sum) : sum);
        });
    }
    for_channels(node.ne[0], node.ne[2], worker, [&](int64_t sequence, int64_t channel) {
        const auto function = taps.ne[0] == 3 ? convolve_channels<3> : convolve_channels<4>;
        function(input.at<float>(channel, sequence), input.ne[0], taps.at<float>(channel),
                 node.at<float>(0, sequence) + channel, node.ne[0], job.silu,
                 channel + kLanes == node.ne[0]);
    });
}

}  // namespace llamakv::ISA
