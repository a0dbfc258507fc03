/* Preloaded, it stands in for a DRM driver's fdinfo: that of a descriptor whose file is named
   like a render node reads as the content of that file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int open64(const char *path, int flags, int mode) {
  int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
  int pid, descriptor;
  char link[64], target[4096] = "";
  if (sscanf(path, "/proc/%d/fdinfo/%d", &pid, &descriptor) == 2) {
    sprintf(link, "/proc/%d/fd/%d", pid, descriptor);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "renderD")) path = link;
  }
  return real(path, flags, mode);
}
