#include "api.h"

#include <new>

#include "hook.h"

using namespace llamakv;

bool llamakv_supports(const char* isa) { return find_instruction_set(isa).has_value(); }

double llamakv_packed_ratio(int type) {
    if (!is_copied(static_cast<Type>(type))) return 0;
#define X(ours, number, name, weights) \
    if (type == number) return double{kPackedBytes<Block##ours>} / sizeof(Block##ours);
    LLAMAKV_WEIGHT_TYPES(X)
#undef X
    return 0;
}

const char* llamakv_verify(Lookup lookup) { return verify_layout(lookup); }

Hook* llamakv_create(const char* isa, Lookup lookup) {
    try {
        const auto set = find_instruction_set(isa);
        return set && set->works() ? new Hook(*set, lookup) : nullptr;
    } catch (const std::bad_alloc&) {
        return nullptr;
    }
}

void llamakv_allow_packing(Hook* hook, size_t bytes, size_t expert_bytes, bool expanded) {
    hook->weights().allow_copies(bytes, expert_bytes, expanded);
}

size_t llamakv_packed_bytes(Hook* hook) { return hook->weights().copied_bytes(); }

void llamakv_ignore_accelerators(Hook* hook) { hook->placement().ignore_accelerators(); }

bool llamakv_on_node(Tensor* node, bool ask, void* hook) {
    if (ask) static_cast<Hook*>(hook)->on_node(*node);
    // Asking for no node's result keeps the graph in one piece.
    return !ask;
}

const char* llamakv_running(const Hook* hook, size_t row) { return hook->running(row); }

int llamakv_pruned_tasks(const Hook* hook) { return hook->pruning().pruned_tasks(); }

void llamakv_observe(Hook* hook, Observer observer) { hook->observe(observer); }

void llamakv_destroy(Hook* hook) { delete hook; }
