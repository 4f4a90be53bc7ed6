// Preloaded into CPython on Linux, this adds up the time for which each thread holds the GIL.
//
// CPython signals one condition variable whenever it drops the GIL, and another whenever it has taken it.
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

static int (*real_signal)(pthread_cond_t*);
static pthread_cond_t *dropping, *taking;
static __thread pthread_cond_t* latest;
static __thread int is_main;
// Only the holder of the GIL touches these.
static double since, held[2];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t* condition) {
  // RTLD_NEXT may give the symbol's oldest version, which is for another layout of the variable.
  if (!real_signal) real_signal = dlsym(dlopen("libc.so.6", RTLD_LAZY), "pthread_cond_signal");
  if (is_main && !taking) taking = condition;
  if (condition == taking) since = now();
  if (condition == dropping) held[is_main] += now() - since;
  latest = condition;
  return real_signal(condition);
}

// ctypes drops the GIL just before a call and takes it just after, which tells the two variables.
void start_clock(void) { dropping = latest, is_main = 1; }

double seconds_held(int by_main_thread) { return held[by_main_thread]; }
