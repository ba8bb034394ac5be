// For LD_PRELOAD: what a device cgroup does. The mode allows the file, and open() gives EPERM.
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

extern "C" int open(const char* path, int flags, int mode) {
  const char* denied = getenv("DENIED_DEVICES");
  if (denied && strncmp(path, denied, strlen(denied)) == 0) return errno = EPERM, -1;
  return syscall(SYS_open, path, flags, mode);
}
extern "C" int open64(const char* path, int flags, int mode) { return open(path, flags, mode); }
