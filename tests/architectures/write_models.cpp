// llama.cpp's test-llama-archs, with only its --out mode, so that it needs no library but libllama.
#define main all_modes
#include "tests/test-llama-archs.cpp"
#undef main

common_log* common_log_main() { return nullptr; }
void common_log_add(common_log*, ggml_log_level, const char*, ...) {}
int common_log_get_verbosity(ggml_log_level) { return LOG_LEVEL_DEBUG; }
int common_log_get_verbosity_thold() { return LOG_LEVEL_OUTPUT; }

int main(int, char** argv) {
    const char *folder = argv[1], *pattern = argv[2];
    // At the default deviation the logits hardly depend on the prompt, so a wrong cache would pass.
    const float deviation = 0.25f;
    const size_t seed = 1;
    llama_backend_init();
    init_normal_pool(seed, deviation);
    return save_models(pattern, seed, deviation, LOG_LEVEL_ERROR, folder);
}
