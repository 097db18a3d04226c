#include "cpp/server/echo.h"

#include "cpp/common/logprobs.h"
#include "cpp/llama/options.h"
#include "cpp/server/hooks/ggml-paged-requests.h"

#include <limits>

namespace ggml_paged {
namespace {

// The top tokens are kept for every token of the prompt, so their number is limited.
constexpr int32_t max_echo_logprobs = 100;

// JSON holds only whole characters. OpenAI writes any other token as its bytes.
std::string name_of_token(const std::string & text) {
    if (is_valid_utf8(text)) {
        return text;
    }
    std::string name = "bytes:";
    for (const char byte : text) {
        name += string_format("\\x%02x", static_cast<unsigned char>(byte));
    }
    return name;
}

// JSON has no infinity.
double finite(float logprob) {
    return std::max(logprob, std::numeric_limits<float>::lowest());
}

// Stock has no probability for a token that ends within a character. If that is the only token it still gets an entry,
// because clients find the prompt's last token by counting from the end.
std::vector<Echo::Token> generated_tokens(const server_task_result_cmpl_final & result, size_t top_count) {
    std::vector<Echo::Token> tokens;
    for (const completion_token_output & output : result.probs_output) {
        Echo::Token token{output.text_to_send, std::log(output.prob), {}};
        for (size_t i = 0; i < std::min(top_count, output.probs.size()); ++i) {
            token.top.emplace_back(output.probs[i].txt, std::log(output.probs[i].prob));
        }
        tokens.push_back(std::move(token));
    }
    tokens.resize(std::max<size_t>(tokens.size(), 1));
    return tokens;
}

void add_openai_logprobs(const std::vector<Echo::Token> & tokens, json & logprobs) {
    json texts = json::array();
    json values = json::array();
    json tops = json::array();
    json offsets = json::array();
    int64_t characters = 0;
    for (const Echo::Token & token : tokens) {
        json top = json::object();
        for (const auto & [text, logprob] : token.top) {
            if (!top.contains(name_of_token(text))) {
                top[name_of_token(text)] = finite(logprob);
            }
        }
        texts.push_back(json(name_of_token(token.text)));
        values.push_back(token.logprob ? json(finite(token.logprob.value_or(0))) : json(nullptr));
        tops.push_back(token.logprob ? top : json(nullptr));
        offsets.push_back(json(characters));
        characters += std::count_if(token.text.begin(), token.text.end(), [](char c) { return (c & 0xc0) != 0x80; });
    }
    logprobs["tokens"] = texts;
    logprobs["token_logprobs"] = values;
    logprobs["top_logprobs"] = tops;
    logprobs["text_offset"] = offsets;
}

} // namespace

void Echo::score(size_t index, int32_t token, llama_context & context, int32_t row) {
    const int32_t vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(&context)));
    const float * logits = llama_get_logits_ith(&context, row);
    if (logits == nullptr) {
        throw std::runtime_error("this model gives no logits for the tokens of a prompt");
    }
    const Logprobs logprobs = logprobs_of(logits, vocabulary_size, token, top_count.value_or(0));
    prompt[index].logprob = logprobs.chosen;
    prompt[index].top.clear(); // After a preemption a token may be computed again.
    for (size_t i = 0; i < logprobs.top.size(); ++i) {
        prompt[index].top.emplace_back(common_token_to_piece(&context, logprobs.top_tokens[i]), logprobs.top[i]);
    }
}

// A cached token has no logits, so a prompt that is scored reuses no KV.
void hooks::read_echo(const json & request, const llama_vocab * vocabulary, server_task & task) {
    task_params & params = task.params;
    if (!default_options().enabled || params.stream || !json_value(request, "echo", false)) {
        return;
    }
    const auto echo = std::make_shared<Echo>();
    for (size_t i = 0; i < task.tokens.size(); ++i) {
        if (task.tokens[i] == LLAMA_TOKEN_NULL) {
            throw std::invalid_argument("echo needs a prompt of text alone");
        }
        const bool is_added =
            i == 0 && llama_vocab_get_add_bos(vocabulary) && task.tokens[i] == llama_vocab_bos(vocabulary);
        echo->prompt.push_back({is_added ? "" : common_token_to_piece(vocabulary, task.tokens[i]), {}, {}});
    }
    if (params.sampling.n_probs > 0 || (request.contains("logprobs") && request.at("logprobs").is_number())) {
        if (params.sampling.n_probs < 0 || params.sampling.n_probs > max_echo_logprobs) {
            throw std::invalid_argument(string_format("with echo, logprobs must be from 0 to %d", max_echo_logprobs));
        }
        echo->top_count = params.sampling.n_probs;
        params.sampling.n_probs = std::max(params.sampling.n_probs, 1);
        params.sampling.backend_sampling = false;
        params.cache_prompt = false;
    }
    params.paged.echo = echo;
}

// With max_tokens 0 the server still samples a token, which OpenAI does not.
void hooks::add_echo(const server_task_result_cmpl_final & result, json & response) {
    const Echo * echo = result.generation_params.paged.echo.get();
    if (echo == nullptr) {
        return;
    }
    const bool generates = result.generation_params.n_predict != 0;
    json & choice = response["choices"][0];
    std::string text;
    for (const Echo::Token & token : echo->prompt) {
        text += token.text;
    }
    choice["text"] = text + (generates ? choice["text"].get<std::string>() : "");
    if (echo->top_count) {
        std::vector<Echo::Token> tokens = echo->prompt;
        if (generates) {
            const std::vector<Echo::Token> generated = generated_tokens(result, *echo->top_count);
            tokens.insert(tokens.end(), generated.begin(), generated.end());
        }
        json logprobs = choice["logprobs"].is_object() ? choice["logprobs"] : json::object();
        add_openai_logprobs(tokens, logprobs);
        choice["logprobs"] = logprobs;
    }
}

} // namespace ggml_paged
