#include "cpp/server/echo/echo.h"

#include "cpp/common/logprobs.h"
#include "cpp/server/echo/token_texts.h"
#include "cpp/server/hooks/ggml-paged-requests.h"

#include <limits>

namespace ggml_paged {
namespace {

// `logprobs` is limited because that many top tokens are kept for every token of the prompt.
constexpr int32_t max_echo_logprobs = 100;

// JSON holds only valid UTF-8, so any other token is spelt as its bytes, as OpenAI's API does.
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

// Clamps a log-probability, because JSON has no infinity.
double finite(float logprob) {
    return std::max(logprob, std::numeric_limits<float>::lowest());
}

Echo::Token generated_token(const completion_token_output & output, size_t top_count) {
    Echo::Token token{output.text_to_send, std::log(output.prob), {}};
    for (size_t i = 0; i < std::min(top_count, output.probs.size()); ++i) {
        token.top.emplace_back(output.probs[i].txt, std::log(output.probs[i].prob));
    }
    return token;
}

int64_t characters_in(const std::string & text) {
    return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

// Adds OpenAI's four lists to `logprobs`. `characters` is the first token's offset in the text.
void add_openai_logprobs(const std::vector<Echo::Token> & tokens, int64_t characters, json & logprobs) {
    json texts = json::array();
    json values = json::array();
    json tops = json::array();
    json offsets = json::array();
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
        characters += characters_in(token.text);
    }
    logprobs["tokens"] = texts;
    logprobs["token_logprobs"] = values;
    logprobs["top_logprobs"] = tops;
    logprobs["text_offset"] = offsets;
}

// Fills in one choice of a response or of a stream's chunk, and returns how many characters have then been sent. The
// prompt comes first if `sent` is empty. The token that the server samples under max_tokens 0 is dropped, as in OpenAI.
int64_t write_choice(const task_params & params, std::optional<int64_t> sent,
                     const std::vector<Echo::Token> & generated, json & choice) {
    const Echo & echo = *params.paged.echo;
    std::vector<Echo::Token> tokens = sent ? std::vector<Echo::Token>() : echo.prompt;
    std::string text;
    for (const Echo::Token & token : tokens) {
        text += token.text;
    }
    if (params.n_predict != 0) {
        text += choice["text"].get<std::string>();
        tokens.insert(tokens.end(), generated.begin(), generated.end());
    }
    choice["text"] = text;
    if (echo.top_count) {
        json logprobs = choice["logprobs"].is_object() ? choice["logprobs"] : json::object();
        add_openai_logprobs(tokens, sent.value_or(0), logprobs);
        choice["logprobs"] = logprobs;
    }
    return sent.value_or(0) + characters_in(text);
}

// Replaces a stream's chunk, so that the server sends the JSON to which the echo has been added.
class EchoedChunk final : public server_task_result_cmpl_partial {
public:
    EchoedChunk(const server_task_result_cmpl_partial & chunk, json response)
        : server_task_result_cmpl_partial(chunk), response_(std::move(response)) {}

    json to_json() override { return response_; }

private:
    json response_;
};

// Returns the request's prompt number `index` if that is text alone, and not token ids or a mixture.
std::optional<std::string> text_of_prompt(const json & prompts, size_t index) {
    const bool is_list = prompts.is_array() && !json_is_array_and_contains_numbers(prompts);
    const json & prompt = is_list ? prompts.at(index) : prompts;
    return prompt.is_string() ? std::optional(prompt.get<std::string>()) : std::nullopt;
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
void hooks::read_echo(const json & request, size_t index, const llama_vocab * vocabulary, server_task & task) {
    task_params & params = task.params;
    if (!json_value(request, "echo", false)) {
        return;
    }
    std::vector<int32_t> tokens;
    for (size_t i = 0; i < task.tokens.size(); ++i) {
        if (tokens.emplace_back(task.tokens[i]) == LLAMA_TOKEN_NULL) {
            throw std::invalid_argument("echo needs a prompt of text alone");
        }
    }
    const auto echo = std::make_shared<Echo>();
    for (std::string & text : token_texts(*vocabulary, tokens, text_of_prompt(request.at("prompt"), index))) {
        echo->prompt.push_back({std::move(text), {}, {}});
    }
    echo->streamed.resize(std::max(params.n_cmpl, 1));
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

// Stock gives no probability for a token that ends within a character. If that is the answer's only token, it still
// gets an entry, because clients find the prompt's last token by counting from the end.
void hooks::add_echo(const server_task_result_cmpl_final & result, json & response) {
    const Echo * echo = result.generation_params.paged.echo.get();
    if (echo == nullptr || echo->streamed[result.index % echo->streamed.size()]) {
        return;
    }
    std::vector<Echo::Token> generated;
    generated.reserve(result.probs_output.size());
    for (const completion_token_output & output : result.probs_output) {
        generated.push_back(generated_token(output, echo->top_count.value_or(0)));
    }
    generated.resize(std::max<size_t>(generated.size(), 1));
    write_choice(result.generation_params, std::nullopt, generated, response["choices"][0]);
}

// The prompt goes out with the first token, because only then are all its scores known.
void hooks::add_echo_to_stream(const server_task & task, std::unique_ptr<server_task_result_cmpl_partial> & chunk) {
    Echo * echo = task.params.paged.echo.get();
    if (echo == nullptr || chunk->is_begin || chunk->is_progress) {
        return;
    }
    json response = chunk->to_json_oaicompat();
    std::optional<int64_t> & sent = echo->streamed[task.index % echo->streamed.size()];
    sent = write_choice(task.params, sent, {generated_token(chunk->prob_output, echo->top_count.value_or(0))},
                        response["choices"][0]);
    chunk = std::make_unique<EchoedChunk>(*chunk, std::move(response));
}

} // namespace ggml_paged
