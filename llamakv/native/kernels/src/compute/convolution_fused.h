// The short convolution in one pass, from the tokens' rows to its own. The matrix with a row for
// each channel, which takes two transpositions, is never made.
#pragma once

#include "activation.h"

namespace llamakv::ISA {

// Some channels of one sequence, on their way through its tokens. All of it stays in the L1 cache.
template <int kTaps>
class ChannelWindow {
  public:
    static constexpr int kMostChannels = 512, kKept = kTaps - 1;

    ChannelWindow(const float* __restrict taps, const float* __restrict kept, int channels)
        : channels_(channels) {
        for (int c = 0; c < channels; c++) {
            UNROLL
            for (int k = 0; k < kTaps; k++) taps_[k][c] = taps[c * kTaps + k];
        }
        for (int c = 0; c < channels; c++) {
            UNROLL
            for (int k = 0; k < kKept; k++) columns_[k][c] = kept[c * kKept + k];
        }
    }

    // `to` may be `from`. It fetches what lies `ahead` floats after `from`.
    void advance(const float* from, float* to, int64_t ahead, bool with_silu) {
        for (int c = 0; c < channels_; c += kLanes) {
            prefetch(from + c + ahead);
            Floats later = load<Floats>(from + c), sum = later * load<Floats>(taps_[kKept] + c);
            UNROLL
            for (int k = kKept - 1; k >= 0; k--) {
                const Floats column = load<Floats>(columns_[k] + c);
                sum += column * load<Floats>(taps_[k] + c);
                store(columns_[k] + c, std::exchange(later, column));
            }
            store(to + c, with_silu ? silu(sum) : sum);
        }
    }

    void save(float* __restrict kept) const {
        const int channels = channels_;
        for (int c = 0; c < channels; c++) {
            UNROLL
            for (int k = 0; k < kKept; k++) kept[c * kKept + k] = columns_[k][c];
        }
    }

  private:
    alignas(64) float taps_[kTaps][kMostChannels], columns_[kKept][kMostChannels];
    const int channels_;
};

template <int kTaps>
void convolve_tokens(const ConvolutionJob& job, const Worker& worker) {
    using Window = ChannelWindow<kTaps>;
    const Tensor node = *job.node, taps = *node.src[1];
    const Tensor kept = *node.src[0]->src[0], fresh = *node.src[0]->src[1];
    const Range mine = worker.share(node.ne[0] / kLanes);
    const int64_t end = mine.end * kLanes, stride = fresh.nb[0] / sizeof(float);
    for (int64_t sequence = 0; sequence < node.ne[2]; sequence++) {
        for (int64_t first = mine.begin * kLanes; first < end; first += Window::kMostChannels) {
            Window window(taps.at<float>(first), kept.at<float>(first, sequence),
                          smaller<int64_t>(Window::kMostChannels, end - first));
            for (int64_t t = 0; t < node.ne[1]; t++) {
                window.advance(fresh.at<float>(first, sequence) + t * stride,
                               node.at<float>(t, sequence) + first,
                               t + 2 < node.ne[1] ? 2 * stride : Window::kMostChannels, job.silu);
            }
            window.save(job.cache + (sequence * node.ne[0] + first) * Window::kKept);
        }
    }
}

inline void convolve_fused(const ConvolutionJob& job, const Worker& worker) {
    (job.node->src[1]->ne[0] == 3 ? convolve_tokens<3> : convolve_tokens<4>)(job, worker);
}

}  // namespace llamakv::ISA
