#include "ledger_file.h"

#include <endian.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "../memory/lock.h"

namespace ortrocm {
namespace {

constexpr int kAttempts = 100;
// Lets `rm -r` finish, which fails if a file appears in the folder that it is emptying.
constexpr std::chrono::milliseconds kPause{20};

// Never destroyed: the watching thread outlives main().
auto& open_files = *new std::set<std::shared_ptr<LedgerFile>>;
int notifications = -1;

template <class Number>
Number checked(Number result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

struct stat status_of(int descriptor) {
  struct stat status;
  checked(fstat(descriptor, &status));
  return status;
}

std::string random_name() {
  std::random_device random;
  char text[13];
  snprintf(text, sizeof text, "%06x%06x", random() & 0xffffff, random() & 0xffffff);
  return text;
}

void await_removals(int events) {
  sigset_t all;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  char buffer[4096];
  while (TEMP_FAILURE_RETRY(read(events, buffer, sizeof buffer)) > 0) {
    std::this_thread::sleep_for(kPause);
    memory::Lock lock;
    LedgerFile::put_back_all();
  }
}

// Not on first use: a fork holds glibc's list of handlers while it waits for memory::Lock.
const int fork_handler = pthread_atfork(nullptr, nullptr, LedgerFile::forget_all);

}  // namespace

std::shared_ptr<LedgerFile> LedgerFile::create(Place place, std::string_view content) {
  std::shared_ptr<LedgerFile> file(new LedgerFile(std::move(place)));
  file->make(content);
  open_files.insert(file);
  return file;
}

// Until it is locked, a file looks abandoned, and a reader may sweep it away. A reader removes by
// name, so no name is used twice.
void LedgerFile::make(std::string_view content) {
  int folder_flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | (place_.is_private ? O_NOFOLLOW : 0);
  Descriptor folder{checked(open(place_.folder.c_str(), folder_flags))};
  if (place_.is_private && status_of(folder.number).st_uid != geteuid())
    throw std::system_error(EACCES, std::generic_category());
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::string name = place_.stem + random_name() + place_.suffix;
    int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    Descriptor file{checked(openat(folder.number, name.c_str(), flags, 0644))};
    try {
      checked(fchmod(file.number, 0644));  // whatever the umask, other users may need to read it
      for (auto rest = content; !rest.empty();)
        rest.remove_prefix(checked(::write(file.number, rest.data(), rest.size())));
      int locked = flock(file.number, LOCK_EX | LOCK_NB);
      if (locked < 0 && errno == EWOULDBLOCK) continue;
      checked(locked);
      if (status_of(file.number).st_nlink == 0) continue;
    } catch (const std::system_error&) {
      unlinkat(folder.number, name.c_str(), 0);
      throw;
    }
    std::swap(descriptor_, file.number);
    path_ = place_.folder + '/' + name;
    return;
  }
  throw std::system_error(EAGAIN, std::generic_category());
}

void LedgerFile::put_back_all() {
  for (const auto& file : open_files) try {
      file->put_back();
    } catch (const std::system_error&) {  // the next change of the ledger tries again
    }
}

void LedgerFile::put_back() {
  if (access(path_.c_str(), F_OK) == 0) return;
  std::string content(status_of(descriptor_).st_size, '\0');
  content.resize(checked(pread(descriptor_, content.data(), content.size(), 0)));
  mkdir(place_.folder.c_str(), place_.is_private ? 0700 : 0777);
  make(content);
  if (watched_) watch();
}

void LedgerFile::watch() {
  if (notifications < 0) {
    Descriptor events{checked(inotify_init1(IN_CLOEXEC))};
    std::thread(await_removals, events.number).detach();
    std::swap(notifications, events.number);
  }
  watched_ = true;
  // Removing a file that is open changes only its count of links.
  int added = inotify_add_watch(notifications, path_.c_str(), IN_ATTRIB | IN_MOVE_SELF);
  if (added < 0 && errno == ENOENT) return put_back();
  checked(added);
}

bool LedgerFile::write(uint64_t offset, std::string_view bytes) {
  return descriptor_ >= 0 &&
         pwrite(descriptor_, bytes.data(), bytes.size(), offset) == ssize_t(bytes.size());
}

void LedgerFile::write_number(uint64_t offset, uint64_t number) {
  number = htole64(number);
  write(offset, {reinterpret_cast<const char*>(&number), sizeof number});
}

void LedgerFile::release() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  close(std::exchange(descriptor_, -1));
  open_files.erase(shared_from_this());
}

void LedgerFile::release_all() {
  for (const auto& file : std::set(open_files)) file->release();
}

void LedgerFile::keep_across_exec() {
  if (descriptor_ < 0) return;
  fcntl(std::exchange(descriptor_, -1), F_SETFD, 0);
  open_files.erase(shared_from_this());
}

// A forked child shares each flock, which would then outlive a parent that is killed.
void LedgerFile::forget_all() {
  for (const auto& file : open_files) close(std::exchange(file->descriptor_, -1));
  open_files.clear();
  if (notifications >= 0) close(std::exchange(notifications, -1));
}

}  // namespace ortrocm
