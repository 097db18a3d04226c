#include "cpp/llama/trial/records.h"

#include "cpp/attention/gpu/device.h"
#include "cpp/common/error.h"
#include "cpp/common/file.h"
#include "cpp/common/sha256.h"
#include "cpp/common/version.h"

#include <llama-impl.h>

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace ggml_paged {
namespace {

// A record has three lines: the key, a 1 or a 0 for each kind of batch, and the summary. This summary is written before
// the trial, and so stays if the process dies in it.
constexpr std::string_view unfinished_trial = "it crashed, or was interrupted";

// An unfinished record that is younger than this may be that of a trial which another process is still running.
constexpr std::chrono::seconds longest_trial{10};

std::string variable(const char * name) {
    const char * value = std::getenv(name);
    return value != nullptr ? value : "";
}

// This is the folder in which the Python package keeps its converted models.
std::filesystem::path cache_folder() {
    const std::pair<const char *, const char *> places[] = {{"GGML_PAGED_CACHE", ""},
                                                            {"XDG_CACHE_HOME", "ggml-paged"},
                                                            {"LOCALAPPDATA", "ggml-paged"},
                                                            {"HOME", ".cache/ggml-paged"}};
    for (const auto & [name, inner] : places) {
        if (const std::string folder = variable(name); !folder.empty()) {
            return path_from_utf8(folder.rfind("~/", 0) == 0 ? variable("HOME") + folder.substr(1) : folder) / inner;
        }
    }
    fail(GGML_PAGED_UNSUPPORTED, "there is no folder for the record of our kernel's trial: set GGML_PAGED_CACHE");
}

std::string key_of(const TrialShape & shape) {
    const ggml_paged_plan_params & plan = shape.plan;
    const gpu::DeviceInfo info = gpu::describe(plan.cuda_device);
    std::ostringstream key;
    key.imbue(std::locale::classic());
    key << info.name << ", " << info.multiprocessors << " SMs, " << info.software << ", ggml-paged " << version()
        << ", ggml " << ggml_version() << ' ' << ggml_commit() << ", " << plan.heads << " heads over " << plan.kv_heads
        << ", K " << plan.k_dim << ' ' << ggml_type_name(shape.k_type) << ", V " << plan.v_dim << ' '
        << ggml_type_name(shape.v_type) << ", causal " << plan.causal << ", window " << plan.window << ", chunk "
        << plan.chunk << ", soft cap " << shape.softcap << ", ALiBi " << shape.max_alibi_bias << ", sinks "
        << shape.has_sinks << '\n';
    return key.str();
}

class Record {
public:
    explicit Record(const std::string & key)
        : key_(key), path_(cache_folder() / "gpu-trials" / (hex_of(sha256(key)).substr(0, 16) + ".txt")) {}

    std::string path() const { return path_.u8string(); }

    // Returns nothing if the record is missing or damaged.
    std::optional<Verdict> read() const {
        std::optional<Verdict> verdict = parse();
        while (verdict && verdict->summary == unfinished_trial && is_young()) {
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
            verdict = parse();
        }
        return verdict;
    }

    // Without a record, a kernel that crashes would do so at every start. So a failure to write means stock attention.
    void write(const Verdict & verdict) const {
        std::string text = key_;
        for (const bool wins : verdict.wins) {
            text += wins ? '1' : '0';
        }
        std::error_code error;
        std::filesystem::create_directories(path_.parent_path(), error);
        error = error ? error : write_file_atomically(path_, text + '\n' + verdict.summary + '\n');
        if (error) {
            fail(GGML_PAGED_UNSUPPORTED, "our kernel's trial cannot be recorded in ", path(), ": ", error.message(),
                 ". Set GGML_PAGED_CACHE to a folder that can be written");
        }
    }

    void remove() const {
        std::error_code ignored;
        std::filesystem::remove(path_, ignored);
    }

private:
    std::optional<Verdict> parse() const {
        const std::string text = read_file(path_, 4096).value_or("");
        Verdict verdict;
        const size_t summary = key_.size() + verdict.wins.size() + 1;
        if (text.rfind(key_, 0) != 0 || text.find_first_not_of("01", key_.size()) != summary - 1 ||
            text.back() != '\n') {
            return std::nullopt;
        }
        for (size_t i = 0; i < verdict.wins.size(); ++i) {
            verdict.wins[i] = text[key_.size() + i] == '1';
        }
        verdict.summary = text.substr(summary, text.size() - summary - 1);
        return verdict;
    }

    bool is_young() const {
        std::error_code error;
        const auto written = std::filesystem::last_write_time(path_, error);
        return !error && std::chrono::abs(std::filesystem::file_time_type::clock::now() - written) < longest_trial;
    }

    std::string key_;
    std::filesystem::path path_;
};

Verdict run_and_record(ggml_backend_dev_t gpu, const TrialShape & shape, const Record & record) {
    record.write({{}, std::string(unfinished_trial)});
    Verdict verdict;
    try {
        verdict = run_trial(gpu, shape);
    } catch (const Error & error) {
        if (error.status() != GGML_PAGED_INTERNAL) { // The trial could not start, which may be different next time.
            record.remove();
            fail(GGML_PAGED_UNSUPPORTED, error.what());
        }
        verdict.summary = error.what();
    }
    record.write(verdict);
    LLAMA_LOG_WARN("ggml-paged: our kernel's trial on %s: %s; recorded in %s\n",
                   gpu::describe(shape.plan.cuda_device).name.c_str(), verdict.summary.c_str(), record.path().c_str());
    return verdict;
}

} // namespace

Verdict verdict_for(ggml_backend_dev_t gpu, const TrialShape & shape) {
    static std::mutex mutex; // Two trials at once would disturb each other's times.
    const std::scoped_lock lock(mutex);
    const Record record(key_of(shape));
    const std::optional<Verdict> known = record.read();
    Verdict verdict = known ? *known : run_and_record(gpu, shape, record);
    if (!verdict.wins_any()) {
        fail(GGML_PAGED_UNSUPPORTED, "our kernel lost its trial: ", verdict.summary, ". To try it again, delete ",
             record.path());
    }
    return verdict;
}

} // namespace ggml_paged
