// Turns nodes into custom ops that run our kernels, and back again.
#pragma once

#include <cstring>
#include <unordered_map>

#include "convoy.h"

namespace llamakv {

class Operation;

// A node that we have taken: what it was, and what its operation has worked out for it.
struct Task {
    Operation* operation;
    Task* doer;  // Itself, unless its node is skipped: then the one that does the work, if any.
    Tensor* node;
    const Tokens* only;   // Unless this is null, no other token's results are read.
    int readers;          // How many sources of the nodes so far are it, or a view of it.
    uint64_t number;      // No other run of any node has it.
    Task* next;           // In its convoy, or in its prelude if it is in one.
    Task* prelude;        // The first of the small tasks that run before its own work.
    bool in_own_prelude;  // Whether it is the last of them, since no task of ours comes next.
    Op op;
    int32_t params[16];
    alignas(8) char plan_bytes[112];

    template <class Params>
    Params params_as() const {
        Params result;
        std::memcpy(&result, params, sizeof result);
        return result;
    }

    template <class Plan>
    Plan& plan() {
        static_assert(sizeof(Plan) <= sizeof plan_bytes);
        return *reinterpret_cast<Plan*>(plan_bytes);
    }
};

class Takeovers {
  public:
    explicit Takeovers(const History& history) : history_(history) {}

    // If this throws std::bad_alloc, the node is untouched.
    Task& take(Tensor& node, Operation* operation);
    // Has ggml pass over a node, and its barrier, because another does its work.
    void skip(Tensor& node, Task* doer = nullptr);
    // Likewise for a node that we have taken, while a later task carries out its plan.
    static void set_skipped(Task& task, bool skipped);
    // Counts the node among the readers of its sources that are ours. The counts are final when
    // those run only if the graph is computed in one part.
    static void count_reads(const Tensor& node);
    // A reused graph comes back as we left it, but with new inputs.
    void give_back(Tensor& node);
    // The node's task, if it was an `op` and is yet to run. A graph may be computed in several
    // parts.
    Task* pending(const Tensor& node, Op op) const;
    // Null unless we have taken the node.
    static Task* task_of(const Tensor& node) { return record_of(node); }
    // What the node was before we took it, if we did.
    static Op op_of(const Tensor& node);
    // Whether a node has run since this was last asked.
    bool computed_since();
    void observe(Observer observer) { runner_.observe(observer); }

  private:
    struct Record : Task {
        Takeovers* owner;
        uint64_t part;
    };

    static Record* record_of(const Tensor& node);
    static void compute(Tensor* node, int thread, int threads, void* record);

    // llama.cpp builds every graph in the same memory, so few addresses ever occur.
    std::unordered_map<const Tensor*, Record> records_;
    Record* returned_ = nullptr;  // The last one given back, which spares finding it again.
    const History& history_;
    Team team_;
    ConvoyRunner runner_;
    bool computed_ = false;
    uint64_t part_ = 0, taken_ = 0;
};

}  // namespace llamakv
