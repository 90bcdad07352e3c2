#include "attention_plan.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace llamakv {
namespace {

constexpr int kGroupTokens = 64;      // Tokens planned together, one bit each.
constexpr size_t kSegmentCells = 16;  // Fewer cells than this are cheaper behind a mask.
constexpr int kNarrowPieceCells = 64, kWidePieceCells = 256;  // Less is not worth a merge.
constexpr Half kHidden = 0xfc00;                              // Minus infinity.

}  // namespace

AttentionPlan::AttentionPlan(const Tensor& node, const AttentionKernels& kernels,
                             const Tokens* only)
    : first_node(&node),
      mask(node.src[kMask]),
      cell_lists_(node.src[kCellLists]),
      shape_(shape_of(node)),
      heads_(static_cast<int>(node.src[kQueries]->ne[2])),
      kv_heads_(static_cast<int>(node.src[kKeys]->ne[2])),
      workspace_bytes_(kTilePartialBytes + kernels.workspace_bytes) {
    const Tensor &queries = *node.src[kQueries], &keys = *node.src[kKeys];
    const int64_t tokens = queries.ne[1] * queries.ne[3], streams = keys.ne[3];
    std::vector<int32_t> all(only ? 0 : tokens);
    std::iota(all.begin(), all.end(), 0);
    const Tokens wanted = only ? *only : Tokens{all.data(), tokens};
    for (int stream = 0; stream < streams; stream++) {
        const Range range = Range{0, tokens}.part(stream, streams);
        const int32_t* first = std::lower_bound(wanted.begin(), wanted.end(), range.begin);
        const Tokens own{first, std::lower_bound(first, wanted.end(), range.end) - first};
        if (!own.count) continue;
        if (!mask) add_unmasked(own, stream, static_cast<int>(keys.ne[1]));
        if (mask && !add_masked(node, own, stream)) return;
    }
    cut_into_pieces(kernels);
    give_slots(tokens);
    usable_ = true;
}

void AttentionPlan::add_unmasked(const Tokens& tokens, int stream, int cells) {
    Segment all{{tokens.begin(), tokens.end()}, std::vector<int32_t>(cells), {}, stream, cells};
    std::iota(all.cells.begin(), all.cells.end(), 0);
    segments_.push_back(std::move(all));
}

bool AttentionPlan::add_masked(const Tensor& node, const Tokens& tokens, int stream) {
    std::vector<uint64_t> viewers(node.src[kKeys]->ne[1]);
    std::vector<int32_t> seen;
    for (int64_t first = 0; first < tokens.count; first += kGroupTokens) {
        const Tokens group{tokens.numbers + first,
                           std::min<int64_t>(kGroupTokens, tokens.count - first)};
        if (!read_mask(node, group, viewers, seen)) return false;
        add_segments(group, stream, viewers, seen);
        for (int32_t cell : seen) viewers[cell] = 0;
        seen.clear();
    }
    return true;
}

// Sets viewers[cell] to the tokens that see it, and lists those cells in `seen`.
bool AttentionPlan::read_mask(const Tensor& node, const Tokens& tokens,
                              std::vector<uint64_t>& viewers, std::vector<int32_t>& seen) const {
    const int64_t slice_tokens = node.src[kQueries]->ne[1], columns = mask->ne[0];
    std::vector<uint64_t> by_column(columns);
    std::vector<uint16_t> sixteen(columns);  // Narrow lanes let the compiler vectorize the scan.
    for (const int32_t* token = tokens.begin(); token < tokens.end();) {
        const int64_t slice = *token / slice_tokens;
        const int32_t* slice_end =
            std::lower_bound(token, tokens.end(), (slice + 1) * slice_tokens);
        std::fill(by_column.begin(), by_column.end(), 0);
        while (token < slice_end) {
            const int64_t shift = token - tokens.begin();
            std::fill(sixteen.begin(), sixteen.end(), 0);
            uint16_t biased = 0;
            for (uint16_t bit = 1; bit && token < slice_end; bit <<= 1, token++) {
                const Half* row = mask->at<Half>(*token % slice_tokens, 0, slice % mask->ne[3]);
                for (int64_t c = 0; c < columns; c++) {
                    const uint16_t visible = row[c] == kHidden ? 0 : 0xffff;
                    sixteen[c] |= visible & bit;
                    biased |= visible & row[c];
                }
            }
            if (biased & 0x7fff) return false;
            for (int64_t c = 0; c < columns; c++) by_column[c] |= uint64_t{sixteen[c]} << shift;
        }
        const int32_t* list = cell_lists_ ? cell_lists_->at<int32_t>(slice) : nullptr;
        for (int64_t c = 0; c < columns; c++) {
            const int64_t cell = list ? list[c] : c;
            if (!by_column[c] || cell < 0) continue;
            // A cell that is listed twice counts twice, which one bit cannot say.
            if (cell >= static_cast<int64_t>(viewers.size()) || viewers[cell] & by_column[c]) {
                return false;
            }
            if (!viewers[cell]) seen.push_back(static_cast<int32_t>(cell));
            viewers[cell] |= by_column[c];
        }
    }
    return true;
}

void AttentionPlan::add_segments(const Tokens& tokens, int stream,
                                 const std::vector<uint64_t>& viewers,
                                 const std::vector<int32_t>& seen) {
    struct Audience {
        uint64_t viewers;
        std::vector<int32_t> cells;
    };
    std::vector<Audience> audiences;
    std::unordered_map<uint64_t, size_t> index;
    size_t current = 0;
    for (int32_t cell : seen) {
        if (audiences.empty() || audiences[current].viewers != viewers[cell]) {
            current = index.try_emplace(viewers[cell], audiences.size()).first->second;
            if (current == audiences.size()) audiences.push_back({viewers[cell], {}});
        }
        audiences[current].cells.push_back(cell);
    }

    // The cells that all the tokens see go first in the masked segment, which saves a merge.
    const uint64_t all = ~uint64_t{0} >> (kGroupTokens - tokens.count);
    Segment ragged{{}, {}, {}, stream, 0};
    if (const auto open = index.find(all); open != index.end()) {
        ragged.cells.swap(audiences[open->second].cells);
        ragged.viewers.resize(ragged.cells.size(), all);
        ragged.open_cells = static_cast<int>(ragged.cells.size());
    }
    for (Audience& audience : audiences) {
        if (audience.cells.size() < kSegmentCells) {
            ragged.cells.insert(ragged.cells.end(), audience.cells.begin(), audience.cells.end());
            ragged.viewers.resize(ragged.cells.size(), audience.viewers);
            continue;
        }
        const int cells = static_cast<int>(audience.cells.size());
        Segment dense{{}, std::move(audience.cells), {}, stream, cells};
        for (uint64_t bits = audience.viewers; bits; bits &= bits - 1) {
            dense.tokens.push_back(tokens.numbers[__builtin_ctzll(bits)]);
        }
        segments_.push_back(std::move(dense));
    }
    if (ragged.cells.empty()) return;
    ragged.tokens.assign(tokens.begin(), tokens.end());
    segments_.push_back(std::move(ragged));
}

// Long segments are split by cells only as far as it takes to give every thread some work.
void AttentionPlan::cut_into_pieces(const AttentionKernels& kernels) {
    auto rows_of = [&](const Segment& segment) {
        return static_cast<int>(segment.tokens.size()) * (heads_ / kv_heads_);
    };
    int64_t narrow_cells = 0, wide_cells = 0;
    for (const Segment& segment : segments_) {
        const int rows = rows_of(segment);
        if (rows <= kernels.max_narrow_rows) {
            narrow_cells += segment.cells.size();
        } else {
            wide_cells += segment.cells.size() * kv_heads_ * divide_up(rows, kernels.max_tile_rows);
        }
    }
    const int narrow_limit =
        std::max<int>(kNarrowPieceCells, divide_up(narrow_cells, most_workers()));
    const int wide_limit =
        std::max<int>(kWidePieceCells, divide_up(wide_cells, most_costly_parts()));

    for (const Segment& segment : segments_) {
        const int rows = rows_of(segment), cells = static_cast<int>(segment.cells.size());
        const int tokens = static_cast<int>(segment.tokens.size());
        const bool narrow = rows <= kernels.max_narrow_rows;
        const int parts = divide_up(cells, narrow ? narrow_limit : wide_limit);
        const int step = divide_up(divide_up(cells, parts), kCellBlock) * kCellBlock;
        for (int first = 0; first < cells; first += step) {
            const int piece = static_cast<int>(pieces_.size());
            const int count = std::min(step, cells - first);
            pieces_.push_back({segment.tokens.data(), &segment.cells[first],
                               segment.viewers.empty() ? nullptr : &segment.viewers[first], tokens,
                               count, segment.open_cells - first, cells - first - count,
                               segment.stream, 0});
            if (narrow) {
                narrow_.push_back(piece);
                continue;
            }
            // Whole vectors of rows, spread evenly over the tiles.
            const int vectors = divide_up(rows, kernels.lanes);
            const int tiles = divide_up(rows, kernels.max_tile_rows);
            for (int head = 0; head < kv_heads_; head++) {
                for (int tile = 0; tile < tiles; tile++) {
                    const int begin = vectors * tile / tiles * kernels.lanes;
                    const int end = std::min(rows, vectors * (tile + 1) / tiles * kernels.lanes);
                    wide_.push_back({piece, head, begin, end - begin});
                }
            }
        }
    }
    // With the large tiles first, the threads finish close together.
    auto cost = [&](const RowTile& tile) {
        return int64_t{pieces_[tile.piece].cell_count} * tile.row_count;
    };
    std::stable_sort(wide_.begin(), wide_.end(),
                     [&](const RowTile& a, const RowTile& b) { return cost(a) > cost(b); });
}

void AttentionPlan::give_slots(int64_t tokens) {
    slots_from_.assign(tokens + 1, 0);
    for (const Piece& piece : pieces_) {
        for (int i = 0; i < piece.token_count; i++) slots_from_[piece.tokens[i] + 1]++;
    }
    for (const RowTile& tile : wide_) {
        Piece& piece = pieces_[tile.piece];
        auto alone = [&](int32_t token) { return slots_from_[token + 1] == 1; };
        if (std::all_of(piece.tokens, piece.tokens + piece.token_count, alone)) {
            piece.first_slot = kNoSlot;
        }
    }
    std::partial_sum(slots_from_.begin(), slots_from_.end(), slots_from_.begin());
    std::vector<int32_t> next = slots_from_;
    slots_.resize(slots_from_.back(), kNoSlot);
    for (Piece& piece : pieces_) {
        if (piece.first_slot == kNoSlot) continue;
        piece.first_slot = slot_count_;
        for (int i = 0; i < piece.token_count; i++) slots_[next[piece.tokens[i]]++] = slot_count_++;
    }
}

AttentionPlan::Shape AttentionPlan::shape_of(const Tensor& node) {
    const int64_t *queries = node.src[kQueries]->ne, *keys = node.src[kKeys]->ne;
    return {queries[1], queries[2], queries[3], keys[1], keys[2], keys[3]};
}

bool AttentionPlan::fits(const Tensor& node) const {
    return node.src[kMask] == mask && node.src[kCellLists] == cell_lists_ &&
           shape_of(node) == shape_;
}

size_t AttentionPlan::scratch_bytes(const Tensor& node) const {
    return most_workers() * workspace_bytes_ +
           sizeof(float) * partial_floats(node.ne[0]) * heads_ * slot_count_;
}

AttentionJob AttentionPlan::job(const Tensor& node, AttentionParams params, char* scratch) const {
    return {&node,
            params,
            pieces_.data(),
            narrow_.data(),
            wide_.data(),
            static_cast<int>(narrow_.size()),
            static_cast<int>(wide_.size()),
            slots_.data(),
            slots_from_.data(),
            reinterpret_cast<float*>(scratch + most_workers() * workspace_bytes_),
            scratch,
            workspace_bytes_};
}

}  // namespace llamakv
