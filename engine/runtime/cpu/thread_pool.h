// A work-stealing parallel_for. It waits for tasks, never for threads, so a step goes on while the system runs
// something else on one of its cores. A thread with nothing to do spins briefly and then sleeps.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MAX_THREADS 1024
#define SPIN_NS 50000

typedef void (*Task)(const void *arguments, long index);

typedef struct {
    _Alignas(64) atomic_long value;
    atomic_long sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

static struct {
    atomic_long threads;
    Task task;
    const void *arguments;
    Counter jobs_started, tasks_left;
    // Each thread's range of tasks: its end in the high half and the next index in the low half, so that one
    // atomic add claims a task. A claim keeps the job open, which makes `task` and `arguments` safe to read.
    struct { _Alignas(64) _Atomic uint64_t range; } queues[MAX_THREADS];
} pool = {
    .threads = 1,
    .jobs_started = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
    .tasks_left = {.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void counter_add(Counter *counter, long amount) {
    counter->value += amount;
    if (counter->sleepers) {
        pthread_mutex_lock(&counter->mutex);
        pthread_mutex_unlock(&counter->mutex);
        pthread_cond_broadcast(&counter->changed);
    }
}

// Workers yield while they spin, which lets the client and the server run. The caller does not: the step needs it.
static void wait_for_change(Counter *counter, long seen, int yield) {
    for (int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline;) {
        if (counter->value != seen) return;
        if (yield) sched_yield();
    }
    pthread_mutex_lock(&counter->mutex);
    counter->sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->mutex);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

static int has_task(uint64_t range) { return (uint32_t)range < range >> 32; }

// Runs this thread's tasks in order, which keeps its reads sequential, and then steals what the others have left.
static void run_tasks(long thread) {
    long done = 0, threads = pool.threads;
    for (long i = 0; i < threads; i++) {
        _Atomic uint64_t *queue = &pool.queues[(thread + i) % threads].range;
        while (has_task(*queue)) {
            uint64_t claim = atomic_fetch_add(queue, 1);
            if (!has_task(claim)) break;
            pool.task(pool.arguments, (uint32_t)claim);
            done++;
        }
    }
    if (done) counter_add(&pool.tasks_left, -done);
}

static void *worker_loop(void *thread) {
    for (;;) {
        long job = pool.jobs_started.value;
        run_tasks((long)thread);
        wait_for_change(&pool.jobs_started, job, 1);
    }
    return NULL;
}

// Calls task(arguments, i) for each i below count. One thread at a time may call it.
static void parallel_for(Task task, const void *arguments, long count) {
    if (count == 1) {
        task(arguments, 0);
        return;
    }
    pool.task = task;
    pool.arguments = arguments;
    pool.tasks_left.value = count;
    for (uint64_t i = 0, threads = pool.threads; i < threads; i++)
        pool.queues[i].range = (count * (i + 1) / threads) << 32 | count * i / threads;
    counter_add(&pool.jobs_started, 1);
    run_tasks(0);
    for (long left; (left = pool.tasks_left.value);) wait_for_change(&pool.tasks_left, left, 0);
}

// Grows the pool to `threads`, the caller included. Returns its size.
long start_threads(long threads) {
    pthread_t worker;
    while (pool.threads < threads && pool.threads < MAX_THREADS) {
        if (pthread_create(&worker, NULL, worker_loop, (void *)(long)pool.threads)) break;
        pool.threads++;
    }
    return pool.threads;
}
