// On Windows a file is locked by opening it with no sharing, and inherits its access rights from its private folder.
#include "cpp/common/file.h"

#include "cpp/common/windows/api.h"

#include <aclapi.h>
#include <sddl.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <memory>
#include <random>
#include <vector>

namespace ggml_paged {
namespace {

namespace fs = std::filesystem;

using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;
using LocalMemory = std::unique_ptr<void, decltype(&LocalFree)>;

std::error_code windows_error(DWORD code = GetLastError()) {
    return {static_cast<int>(code), std::system_category()};
}

// Returns the security identifier (SID) of this process's user as text, or an empty string on failure.
std::wstring user_sid() {
    HANDLE opened = nullptr;
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &opened)) {
        return {};
    }
    const Handle token(opened, CloseHandle);
    struct {
        TOKEN_USER user;
        char sid[SECURITY_MAX_SID_SIZE];
    } answer{};
    DWORD bytes = 0;
    wchar_t * text = nullptr;
    if (!GetTokenInformation(opened, TokenUser, &answer, sizeof(answer), &bytes) ||
        !ConvertSidToStringSidW(answer.user.User.Sid, &text)) {
        return {};
    }
    const LocalMemory owned(text, LocalFree);
    return text;
}

// The system and the administrators can write anywhere, as root can.
bool is_trusted(PSID sid, const std::wstring & user) {
    for (const auto known :
         {WinLocalSystemSid, WinBuiltinAdministratorsSid, WinCreatorOwnerSid, WinCreatorOwnerRightsSid}) {
        if (IsWellKnownSid(sid, known)) {
            return true;
        }
    }
    wchar_t * text = nullptr;
    const LocalMemory owned(ConvertSidToStringSidW(sid, &text) ? text : nullptr, LocalFree);
    return owned && user == text;
}

bool is_private(const fs::path & folder, const std::wstring & user, std::error_code & error) {
    PSID owner = nullptr;
    ACL * rules = nullptr;
    PSECURITY_DESCRIPTOR descriptor = nullptr;
    const DWORD failure =
        GetNamedSecurityInfoW(folder.c_str(), SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION,
                              &owner, nullptr, &rules, nullptr, &descriptor);
    if (failure != ERROR_SUCCESS) {
        error = windows_error(failure);
        return false;
    }
    const LocalMemory owned(descriptor, LocalFree);
    if (rules == nullptr || owner == nullptr || !is_trusted(owner, user)) {
        return false;
    }
    constexpr ACCESS_MASK writes =
        FILE_ADD_FILE | FILE_DELETE_CHILD | WRITE_DAC | WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
    void * entry = nullptr;
    for (DWORD i = 0; GetAce(rules, i, &entry); ++i) {
        auto * rule = static_cast<ACCESS_ALLOWED_ACE *>(entry);
        if (rule->Header.AceType == ACCESS_ALLOWED_ACE_TYPE && (rule->Mask & writes) != 0 &&
            !is_trusted(&rule->SidStart, user)) {
            return false;
        }
    }
    return true;
}

bool write_all(HANDLE file, const std::string & content) {
    for (size_t done = 0; done < content.size();) {
        const auto piece = static_cast<DWORD>(std::min<size_t>(content.size() - done, size_t{1} << 30));
        DWORD written = 0;
        if (!WriteFile(file, content.data() + done, piece, &written, nullptr)) {
            return false;
        }
        done += written;
    }
    return true;
}

bool rename_open_file(HANDLE file, const std::wstring & name) {
    const size_t name_bytes = name.size() * sizeof(wchar_t);
    std::vector<char> memory(sizeof(FILE_RENAME_INFO) + name_bytes);
    auto * info = reinterpret_cast<FILE_RENAME_INFO *>(memory.data());
    info->ReplaceIfExists = TRUE;
    info->FileNameLength = static_cast<DWORD>(name_bytes);
    std::memcpy(memory.data() + offsetof(FILE_RENAME_INFO, FileName), name.data(), name_bytes);
    return SetFileInformationByHandle(file, FileRenameInfo, info, static_cast<DWORD>(memory.size()));
}

} // namespace

bool make_private_folder(const fs::path & folder, std::error_code & error) {
    fs::create_directories(folder.parent_path(), error);
    error.clear(); // If a parent is still missing, CreateDirectoryW reports it.
    const std::wstring user = user_sid();
    const std::wstring full_rights_for_user_alone = L"D:P(A;OICI;FA;;;" + user + L")";
    SECURITY_ATTRIBUTES attributes{sizeof(attributes), nullptr, FALSE};
    if (!ConvertStringSecurityDescriptorToSecurityDescriptorW(full_rights_for_user_alone.c_str(), SDDL_REVISION_1,
                                                              &attributes.lpSecurityDescriptor, nullptr)) {
        error = windows_error();
        return false;
    }
    const LocalMemory owned(attributes.lpSecurityDescriptor, LocalFree);
    if (!CreateDirectoryW(folder.c_str(), &attributes) && GetLastError() != ERROR_ALREADY_EXISTS) {
        error = windows_error();
        return false;
    }
    return fs::is_directory(folder, error) && is_private(folder, user, error);
}

std::error_code for_each_name_in(const fs::path & folder, const std::function<void(const std::string &)> & visit) {
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
        visit(entry->path().filename().u8string());
    }
    return error;
}

std::optional<std::string> read_file(const fs::path & path, size_t max_bytes) {
    std::ifstream file(path, std::ios::binary);
    if (!file) {
        return std::nullopt;
    }
    std::string content(max_bytes, '\0');
    content.resize(file.read(content.data(), static_cast<std::streamsize>(max_bytes)).gcount());
    return content;
}

std::error_code write_file_atomically(const fs::path & path, const std::string & content) {
    const std::wstring temporary = path.native() + L"." + std::to_wstring(100000 + std::random_device()() % 900000);
    HANDLE opened =
        CreateFileW(temporary.c_str(), GENERIC_WRITE | DELETE, 0, nullptr, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr);
    if (opened == INVALID_HANDLE_VALUE) {
        return windows_error();
    }
    Handle file(opened, CloseHandle);
    if (write_all(opened, content) && rename_open_file(opened, path.native())) {
        return {};
    }
    const std::error_code error = windows_error();
    file.reset();
    DeleteFileW(temporary.c_str());
    return error;
}

bool remove_if_unlocked(const fs::path & path) {
    return DeleteFileW(path.c_str());
}

} // namespace ggml_paged
