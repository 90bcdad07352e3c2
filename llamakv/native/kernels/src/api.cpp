#include "api.h"

#include <new>

#include "hook.h"

using namespace llamakv;

bool llamakv_supports(const char* isa) { return find_variant(isa) != nullptr; }

const char* llamakv_verify(Lookup lookup) { return verify_layout(lookup); }

Hook* llamakv_create(const char* isa, Lookup lookup) {
    const Variant* variant = find_variant(isa);
    return variant ? new (std::nothrow) Hook(*variant, lookup) : nullptr;
}

void llamakv_allow_packing(Hook* hook, size_t bytes) { hook->allow_packing(bytes); }

bool llamakv_on_node(Tensor* node, bool ask, void* hook) {
    if (ask) static_cast<Hook*>(hook)->on_node(*node);
    // Asking for no node's result keeps the graph in one piece.
    return !ask;
}

unsigned llamakv_running(const Hook* hook) { return hook->running(); }

void llamakv_destroy(Hook* hook) { delete hook; }
