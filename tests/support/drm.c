/* Preloaded, it stands in for a DRM driver behind a file that is named like a render node. The
   fdinfo of its descriptor reads as the file's content. If that is "xe" or "i915" and the size of
   each tile, it answers that driver's query for memory regions. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <linux/ioctl.h>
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

struct region { uint16_t class, instance; uint32_t page; uint64_t size, rest[9]; };
struct xe_query { uint64_t extensions; uint32_t id, size; void *data; uint64_t reserved[2]; };
struct i915_item { uint64_t id; int32_t size; uint32_t flags; void *data; };
struct i915_query { uint32_t count, flags; struct i915_item *items; };

/* Gives the answer's size, and with room for it, the answer. System memory comes first. */
static int regions(char *sizes, int header, int first_instance, int room, char *out) {
  struct region found[8] = {{.size = 1ull << 40}};
  uint32_t count = 1;
  for (int length; sscanf(sizes, "%lu%n", &found[count].size, &length) == 1; sizes += length)
    found[count].class = 1, found[count].instance = first_instance + count - 1, count++;
  int size = header + count * sizeof *found;
  if (room && room != size) return -EINVAL;
  if (room) memcpy(out, &count, sizeof count), memcpy(out + header, found, size - header);
  return size;
}

int ioctl(int descriptor, unsigned long request, void *argument) {
  int (*real)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
  char node[256] = "";
  if (_IOC_TYPE(request) == 'd') pread(descriptor, node, sizeof node - 1, 0);
  if (!strncmp(node, "xe ", 3) && request == _IOWR('d', 0x40, struct xe_query)) {
    struct xe_query *query = argument;
    int size = query->id == 1 ? regions(node + 3, 8, 1, query->size, query->data) : -EINVAL;
    return size < 0 ? errno = -size, -1 : (query->size = size, 0);
  }
  if (!strncmp(node, "i915 ", 5) && request == _IOWR('d', 0x79, struct i915_query)) {
    struct i915_item *item = ((struct i915_query *)argument)->items;
    int knows = item->id == 4 && !strstr(node, "old");
    return item->size = knows ? regions(node + 5, 16, 0, item->size, item->data) : -EINVAL, 0;
  }
  return real(descriptor, request, argument);
}
