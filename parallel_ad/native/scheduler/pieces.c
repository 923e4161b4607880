/* How a kernel shares one call among the workers. kernels/loops.h says what a kernel must do. */
#include "scheduler.h"

/* Pieces beyond one for each worker even out their speeds, but each has a fixed cost. */
enum { SHORT_PIECE_NS = 40 * 1000, MOST_ROUNDS = 8, MOST_PIECES = 256, AMPLE_TASKS = 4 };

/* The workers that one caller can count on. */
static int workers_at_hand(const Worker *worker) {
    const Scheduler *scheduler = worker->scheduler;
    if (worker->call->log && worker->call->log->cut_for) return worker->call->log->cut_for;
    if (!scheduler) return 1;
    const int workers = exploring() ? scheduler->workers : MIN(scheduler->workers, scheduler->cores);
    return workers / MAX(PEEK(scheduler->shared->callers), 1);
}

int pieces_at_hand(double nanoseconds) {
    const Worker *worker = current_worker;
    const int workers = in_runner && worker && worker->breadth ? workers_at_hand(worker) : 1;
    if (workers < 2 || worker->breadth >= AMPLE_TASKS * workers) return 1;
    /* Whole rounds, in which the pieces of all the tasks that run side by side fill the workers. */
    const double even_share = nanoseconds * worker->breadth / workers;
    const int rounds = (int)MIN(MIN(1 + even_share / SHORT_PIECE_NS, MOST_ROUNDS), workers);
    const double count = MIN(rounds * workers / worker->breadth, nanoseconds / PIECE_NS);
    return count < 2 ? 1 : (int)MIN(count, MOST_PIECES);
}

Grid grid_for(int pieces, npy_intp rows, npy_intp columns, Grain row, Grain column) {
    const npy_intp most_down = MAX(rows / row.unit, 1), most_across = MAX((columns + column.unit - 1) / column.unit, 1);
    const double own_workers = (double)workers_at_hand(current_worker) / current_worker->breadth;
    Grid best = {1, 1};
    double least = INFINITY;
    for (int across = 1; across <= MIN(pieces, most_across); across++) {
        const npy_intp width = MIN((most_across + across - 1) / across * column.unit, columns);
        for (int down = (int)MIN(pieces / across, most_down); down; down /= 2) {
            const double each = ((double)rows / down + row.overhead) * (width + column.overhead);
            /* The rounds, and the wait for the last piece. */
            const double time = each * (MAX(down * across / own_workers, 1) + 0.4);
            if (time < least) least = time, best = (Grid){down, across};
        }
    }
    return best;
}

typedef struct {
    Job job;
    PieceFunction *function;
    void *argument;
    atomic_int troubles;
    atomic_bool has_failed;
    Failure failure;
} Pieces;

static void run_piece(Worker *worker, Job *job, int number) {
    Pieces *pieces = (Pieces *)job;
    drop_gil(worker);
    if (fetestexcept(TROUBLES)) feclearexcept(TROUBLES);
    in_runner = true, failure.type = NULL, withheld_flags = 0;
    pieces->function(pieces->argument, (Piece){number, job->count});
    in_runner = false;
    const int raised = withheld_flags | fetestexcept(TROUBLES);
    if (raised & ~PEEK(pieces->troubles)) pieces->troubles |= raised;
    if (failure.type && !atomic_exchange(&pieces->has_failed, true)) pieces->failure = failure;
}

void share_pieces(int count, PieceFunction *function, void *argument) {
    if (count < 2) return function(argument, (Piece){0, 1});
    if (failure.type) return;
    Worker *worker = current_worker;
    const Worker before = *worker;
    const int withheld = withheld_flags, raised = fetestexcept(TROUBLES);
    /* No Python may run before the kernel has ended, since a signal's handler could use its memory. */
    Call call = {.float_mode = float_mode(), .log = worker->call->log, .shielded = true};
    Pieces pieces = {{run_piece, &call, count, .cost = INFINITY}, function, argument};
    worker->takes_signals = false;
    run_within(worker, &pieces.job, true);
    worker->takes_signals = before.takes_signals, worker->call = before.call, worker->breadth = before.breadth;
    in_runner = true, withheld_flags = withheld, failure.type = NULL;
    if (pieces.has_failed) failure = pieces.failure;
    raise_flags(raised | pieces.troubles);
}
