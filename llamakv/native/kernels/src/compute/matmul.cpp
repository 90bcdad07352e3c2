// Packs weights into panels, and multiplies those on vectors.
#include <utility>

#include "matmul_bytes.h"
#include "matmul_file.h"
#include "panels.h"

namespace llamakv::ISA {
namespace {

template <class Panel>
struct Packer {
    using Source = typename Panel::Source;
    static constexpr size_t kPlanned = kPanelRows * kPackedBytes<Source>;
    static_assert(kPlanned <= sizeof(Panel) && sizeof(Panel) <= kPlanned * 1.04);

    // A short panel repeats its last row.
    static void pack(const char* first_row, size_t stride, int rows, int64_t blocks, char* to) {
        for (int64_t b = 0; b < blocks; b++) {
            auto source = [&](int row) -> const Source& {
                // The CPU does not follow so many streams. This fetches the next panel, in order.
                const size_t ahead = (b * kPanelRows + row) * sizeof(Source);
                for (size_t at = 0; at < sizeof(Source); at += 64) {
                    prefetch(first_row + rows * stride + ahead + at);
                }
                return reinterpret_cast<const Source*>(first_row +
                                                       smaller(row, rows - 1) * stride)[b];
            };
            ROLLED
            for (int half = 0; half < 2; half++)
                reinterpret_cast<Panel*>(to)[b].set_rows(half, source);
        }
    }

    static void read_row(const char* panel, int row, int64_t blocks, float* to) {
        for (int64_t b = 0; b < blocks; b++) {
            reinterpret_cast<const Panel*>(panel)[b].get_row(row, to + b * Panel::Input::kValues);
        }
    }

    // llama.cpp multiplies floats well, and codebooks take the longest to pack.
    static constexpr bool kFloats = sizeof(Source) >= 2 * Panel::Input::kValues;
    static constexpr bool kExpands = kPackedBytes<Source> > sizeof(Source);
    static constexpr bool kBfloats =
        std::is_same_v<Panel, PanelOfFloats<BlockBF16>>;  // Some CPUs multiply those as they are.
    static constexpr int kFewestTokens = kBfloats ? 64 : kFloats ? 32 : kExpands ? 3 : 2;
    // For floats, llama.cpp need not convert the inputs, which takes as long as so many rows.
    static constexpr int kFewestRows = kFloats ? 129 : 1;

    static constexpr Packing kValue{kPanelRows,    Panel::Input::kValues, sizeof(Panel), kExpands,
                                    kFewestTokens, kFewestRows,           pack,          read_row};
};

// Multiplies one panel by one batch, and writes a panel's height of results for each token.
using Pass = void (*)(const char* panel, char* workspace, const char* inputs, int64_t blocks,
                      float* const* results, Lookahead ahead);

template <class Panel, Reading kReading, int kTokens, Fetch kFetch = Fetch::kIntoL2>
void pass(const char* panel, char* workspace, const char* inputs, int64_t blocks,
          float* const* results, Lookahead ahead) {
    const auto* block = reinterpret_cast<const Panel*>(panel);
    const auto* input = reinterpret_cast<const typename Panel::Input*>(inputs);
    auto* unpacked = reinterpret_cast<typename Panel::Unpacked*>(workspace);
    Totals<kTokens> totals{};
    int fetched = 0;
    for (const Panel* end = block + blocks; block < end; block++, input += kTokens) {
        ROLLED
        for (unsigned part = 0; part < Panel::kParts; part++) {
            if (fetched < kTokens) prefetch_results(results[fetched++]);
            ahead.pass<sizeof(Panel) / Panel::kParts, kReading, kFetch>();
            block->template multiply<kReading>(part, *unpacked, input, totals);
        }
        block->finish(input, totals);
        if (kReading != Reading::kPacked) unpacked++;
    }
    UNROLL
    for (int t = 0; t < kTokens; t++) {
        store(results[t], totals.sums[t][0]);
        store(results[t] + kLanes, totals.sums[t][1]);
    }
}

// The passes for one type of panel. They all give the same bits.
struct Passes {
    int64_t block_bytes, unpacked_bytes;
    int64_t lead;  // Bytes by which a lone pass prefetches ahead.
    void (*start_stream)(const char* start, int64_t lead);
    // By the number of tokens, from one. The last two are null where they would never be used.
    Pass packed[kMostBatchTokens], unpacking[kMostBatchTokens], unpacked[kMostBatchTokens];
};

// A panel must stay in the L2 cache for unpacking to pay. NEON goes without, as it is not timed.
constexpr int64_t kUnpackedBytes = kLanes > 4 ? 256 << 10 : 0;
constexpr int64_t kUnpackingBatches = kPairedRuns ? 2 : 6;  // With fewer it does not pay.

// How passes over packed weights prefetch. Choosing inside a pass would lose half the gain, so
// they are compiled each way, for `avx2` and for both kinds of AVX-512.
//
// On Zen 5 the L1 cache makes a narrow step up to a tenth faster, and several streams halve its
// speed. On Ice Lake a core reads one stream a third more slowly than 16. That has not been timed
// on a laptop, whose memory is slower than its cores, and so it is kept to AVX-512. On Zen 3 eight
// streams are the fastest, by 4% over 16 and by a sixth over one.
#if defined(__AVX512BW__)
constexpr Fetch kOnAmd = Fetch::kIntoL1, kElsewhere = Fetch::kStaggered;
#elif defined(__AVX2__) && !defined(__AVXVNNI__)
constexpr Fetch kOnAmd = Fetch::kStaggeredByEight, kElsewhere = Fetch::kIntoL2;
#else
constexpr Fetch kOnAmd = Fetch::kIntoL2, kElsewhere = Fetch::kIntoL2;
#endif

// For a few tokens, on weights that no cache will hold until the next step. Only Zen 5 is timed.
constexpr int kOnceTokens = 6;
#if defined(__AVX512VNNI__)
constexpr Fetch kOnceOnAmd = Fetch::kNonTemporal;
#else
constexpr Fetch kOnceOnAmd = kOnAmd;
#endif

// A longer batch spills registers, but saves a narrow step its second pass: 2 to 15% on Zen 5. With
// 16 registers that pays up to six tokens, and only if the pass has weights to decode.
template <class Panel>
constexpr int kMostLoneTokens = kLanes == 16 ? kMostBatchTokens : 6 * Panel::kUnpackable;

constexpr int64_t lead_of(Fetch fetch) {
    if (fetch == Fetch::kNonTemporal) return 5120;
    return streams_of(fetch) > 1 ? 512 : fetch == Fetch::kIntoL1 ? 8192 : 4096;
}

// Whichever pass first meets a cache line of weights should find it fetched.
Lookahead lookahead(const char* panel, int64_t bytes, int64_t lead, bool last, int64_t batch,
                    int64_t batches) {
    if (batches == 1) return {panel + lead, 64};
    if (last) return {panel + lead, batch == 0 ? 64 : 0};
    // Each batch's pass over this panel fetches its share of the next one.
    return {panel + bytes + bytes * batch / batches, divide_up(64, batches)};
}

void multiply(const Product& product, const Passes& passes, char* workspace) {
    const Inputs& inputs = product.inputs;
    const int64_t bytes = inputs.blocks * passes.block_bytes, batches = product.batches.size();
    const bool alone = product.rows.size() <= kPanelRows;
    const bool may_unpack =
        batches >= kUnpackingBatches && inputs.blocks * passes.unpacked_bytes <= kUnpackedBytes;
    const char* panel = product.panels;
    passes.start_stream(panel, passes.lead);
    for (int64_t row = product.rows.begin; row < product.rows.end; row += kPanelRows) {
        const int64_t rows = smaller<int64_t>(kPanelRows, product.rows.end - row);
        bool unpacked = false;
        for (int64_t b = 0; b < batches; b++) {
            // Batches differ by a token at most, and a step's last is among the longer.
            const Range tokens =
                inputs.batch(b ? product.batches.begin + b - 1 : product.batches.end - 1);
            float short_panel[kMostBatchTokens][kPanelRows], *results[kMostBatchTokens];
            for (int t = 0; t < tokens.size(); t++) {
                results[t] =
                    rows < kPanelRows ? short_panel[t] : product.result(tokens.begin + t) + row;
            }
            Pass pass = (unpacked ? passes.unpacked : passes.packed)[tokens.size() - 1];
            if (may_unpack && !unpacked && passes.unpacking[tokens.size() - 1]) {
                pass = passes.unpacking[tokens.size() - 1];
                unpacked = true;
            }
            pass(panel, workspace, inputs.data + tokens.begin * inputs.token_bytes(), inputs.blocks,
                 results, lookahead(panel, bytes, passes.lead, alone, b, batches));
            for (int t = 0; rows < kPanelRows && t < tokens.size(); t++) {
                std::memcpy(product.result(tokens.begin + t) + row, results[t], 4 * rows);
            }
        }
        panel += bytes;
    }
}

template <class Panel>
struct Exact {
    static constexpr int kBatchTokens = kBatchTokensOf<Panel>;
    static constexpr int kLoneTokens = std::max(kBatchTokens, kMostLoneTokens<Panel>);
    static constexpr bool kUnpacks = kUnpackedBytes && Panel::kUnpackable;

    // A batch unpacks a panel only if it is as long as the longest of kSharers evened-out batches
    // must be. So two batches share one only if they are nearly full, as short ones gain nothing.
    // The batches that then read the panel may have one token fewer.
    static constexpr int kSharers = std::max<int>(kUnpackingBatches, 3);
    static constexpr int kFewestUnpacking = divide_up((kSharers - 1) * kBatchTokens + 1, kSharers);

    template <Reading kReading, int kTokens, int kFewest>
    static constexpr Pass if_used() {
        if constexpr (kUnpacks && kFewest <= kTokens && kTokens <= kBatchTokens) {
            return pass<Panel, kReading, kTokens>;
        }
        return nullptr;
    }

    // Only passes of up to kOnceTokens are compiled for kOnce, since no other is used with it.
    template <Fetch kFetch, Fetch kOnce = kFetch, int... kIndices>
    static constexpr Passes list_passes(std::integer_sequence<int, kIndices...>) {
        return {sizeof(Panel),
                sizeof(typename Panel::Unpacked),
                lead_of(kOnce),
                start_stream<kOnce>,
                {pass < Panel, Reading::kPacked, kIndices + 1,
                 kIndices < kOnceTokens ? kOnce : kFetch > ...},
                {if_used<Reading::kUnpacking, kIndices + 1, kFewestUnpacking>()...},
                {if_used<Reading::kUnpacked, kIndices + 1, kFewestUnpacking - 1>()...}};
    }

    static void run(const Product& product, char* workspace) {
        constexpr std::make_integer_sequence<int, kLoneTokens> kCounts;
        static constexpr Passes kPasses[] = {list_passes<kElsewhere>(kCounts),
                                             list_passes<kOnAmd>(kCounts),
                                             list_passes<kOnAmd, kOnceOnAmd>(kCounts)};
        const bool once = product.uncached && product.inputs.tokens <= kOnceTokens;
        const bool as_amd = kOnAmd == Fetch::kStaggeredByEight ? is_early_zen() : is_amd();
        multiply(product, kPasses[as_amd ? 1 + once : 0], workspace);
    }

    // The workspace is never empty, so that every pass has a block of it to refer to.
    static constexpr Multiplier kValue{
        &kFormOf<typename Panel::Input, kBatchTokens, false, kLoneTokens>, 1,  1, INT32_MAX,
        kUnpacks ? kUnpackedBytes : sizeof(typename Panel::Unpacked),      run};
};

template <int kBatchTokens>
struct Wide {
    template <class Panel>
    using Of = std::conditional_t<in_bytes::kSuits<Panel>, in_bytes::Rounded<Panel, kBatchTokens>,
                                  Exact<Panel>>;
};

const Multiplier* wide(Type type) {
    return is_amd() ? for_type<Wide<in_bytes::kTokensOnAmd>::Of>(type)
                    : for_type<Wide<in_bytes::kMostTokens>::Of>(type);
}

template <class Panel>
using FromFile =
    std::conditional_t<file_rows::kSuits<Panel>, file_rows::Multiplication<Panel>, Absent>;

}  // namespace

extern const MatmulKernels matmul_kernels;
const MatmulKernels matmul_kernels{for_type<Packer, Packing>, for_type<Exact>, wide,
                                   for_type<FromFile>};

}  // namespace llamakv::ISA
