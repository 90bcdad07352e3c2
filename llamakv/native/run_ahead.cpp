// Work that would otherwise take the GIL back between its parts, for run_ahead.py.
#include <algorithm>
#include <chrono>
#include <cstdint>

namespace {

using Clock = std::chrono::steady_clock;

// It writes the seconds for which it lived.
struct Stopwatch {
    double& seconds;
    const Clock::time_point started = Clock::now();

    double so_far() const { return std::chrono::duration<double>(Clock::now() - started).count(); }
    ~Stopwatch() { seconds = so_far(); }
};

}  // namespace

extern "C" {

int32_t llamakv_draw(const float* logits, int32_t count, const void* chain, uint32_t key);

// llama.h's llama_batch.
struct Batch {
    int32_t n_tokens;
    int32_t* token;
    float* embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t* logits;
};

// Sequences.protect. With no memory, there is nothing to protect.
struct Shadow {
    void (*share)(void* memory, int32_t from, int32_t to, int32_t start, int32_t end);
    void* memory;
    int32_t id;
};

// Draws.triggers.
struct Triggers {
    int32_t (*to_piece)(const void* vocabulary, int32_t token, char* to, int32_t room,
                        int32_t strip, bool special);
    const void* vocabulary;
    const char* bytes;
    int32_t count;

    bool are_in(int32_t token) const {
        char piece[256];
        const int32_t size = count ? to_piece(vocabulary, token, piece, sizeof piece, 0, true) : 0;
        if (size < 0) return true;  // It is too long to look at.
        return std::find_first_of(piece, piece + size, bytes, bytes + count) < piece + size;
    }
};

struct Call {
    int32_t (*decode)(void* context, Batch batch);
    float* (*get_logits)(void* context);
    void* context;
    Batch* batch;
    float* logits;   // Out.
    double seconds;  // Out.
};

struct RunAhead {
    Call call;  // Its batch holds the first token.
    Shadow shadow;
    Triggers triggers;
    const void* chain;
    const uint32_t* keys;
    const int32_t *biased, *ends;
    const float* biases;
    int32_t bias_count, end_count, vocabulary, most;
    double seconds;   // No step but the first begins later.
    float* rows;      // Out: each step's logits, as the model gave them.
    int32_t* tokens;  // Out: each step's token, from the second on.
    int32_t steps;    // Out.
};

// Decodes, and waits for a GPU to finish. Returns the status of llama_decode.
__attribute__((visibility("default"))) int32_t llamakv_step(Call* call) {
    const Stopwatch stopwatch{call->seconds};
    const int32_t status = call->decode(call->context, *call->batch);
    call->logits = call->get_logits(call->context);
    return status;
}

// Decodes and samples several tokens of one sequence. Returns the last status of llama_decode.
__attribute__((visibility("default"))) int32_t llamakv_run_ahead(RunAhead* run) {
    Call& call = run->call;
    const Stopwatch stopwatch{call.seconds};
    Batch& batch = *call.batch;
    for (run->steps = 0;; batch.pos[0]++) {
        if (const int32_t status = call.decode(call.context, batch)) return status;
        if (const Shadow& shadow = run->shadow; shadow.memory)
            shadow.share(shadow.memory, batch.seq_id[0][0], shadow.id, batch.pos[0], -1);
        float* logits = call.get_logits(call.context);
        std::copy_n(logits, run->vocabulary, run->rows + int64_t{run->steps} * run->vocabulary);
        if (++run->steps == run->most || stopwatch.so_far() >= run->seconds) return 0;
        for (int i = 0; i < run->bias_count; i++) logits[run->biased[i]] += run->biases[i];
        const int32_t token =
            llamakv_draw(logits, run->vocabulary, run->chain, run->keys[run->steps - 1]);
        if (token < 0 || std::count(run->ends, run->ends + run->end_count, token)) return 0;
        if (run->triggers.are_in(token)) return 0;
        batch.token[0] = run->tokens[run->steps - 1] = token;
    }
}
}
