/* A stand-in library's description: the file `name` beside it, in lines of key=value words.
   Line 0 is the driver, and each later line a device. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char lines[80][512];
static int device_count;

static FILE *open_beside(const char *name, const char *mode) {
  Dl_info library;
  char path[4096];
  dladdr((void *)open_beside, &library);
  snprintf(path, sizeof path, "%s/%s", dirname(strdup(library.dli_fname)), name);
  return fopen(path, mode);
}

static void load(const char *name) {
  FILE *file = open_beside(name, "r");
  for (device_count = -1; fgets(lines[device_count + 1], sizeof lines[0], file);) device_count++;
  fclose(file);
}

static const char *find(intptr_t line, const char *key) {
  char word[64];
  snprintf(word, sizeof word, " %s=", key);
  const char *found = strstr(lines[line], word);
  return found ? found + strlen(word) : NULL;
}

static long long number(intptr_t line, const char *key) {
  return find(line, key) ? strtoll(find(line, key), NULL, 0) : 0;
}

static void text(intptr_t line, const char *key, char *out) {
  sscanf(find(line, key), "%s", out);
  for (; *out; out++) *out = *out == '_' ? ' ' : *out;
}
