/* The interpreter of the bytecode that assembly.py writes. It follows vectors.h, and OPERATORS holds its other cases. */
enum { END, LEAVE_UNLESS, REPEAT, LOOKUP };
enum { LANES = 8, VECTORS = 8 * LANES / BYTES };
typedef long long integer;
typedef union {
    V vectors[VECTORS];
    double numbers[LANES];
    integer bits[LANES];
} Slot;

/* A lane takes `count` rows in turn, from `first` on in the job's `order`. A row's results go to `offset` + its number. */
typedef struct {
    integer first, count, offset;
} Lane;

typedef struct {
    const int *code, *outputs;
    const double *tables;
    Slot *slots;
    const Lane *lanes;
    const integer *order;
    /* The first arguments belong to the row, and the others to the lane. */
    const double *by_row, *by_lane;
    double *results;
    integer row_arguments, lane_arguments, output_count, lane_count;
    /* Where the work stands: the first of the lanes that are running, their turn, and the place in the code. */
    integer lane, turn, place;
} Job;

/* The code gives a slot by its offset in bytes. */
#define SLOT(offset) ((Slot *)(slots + (unsigned)(offset)))
#define ARGUMENT(i) SLOT(code[1 + (i)])->vectors[v]
#define EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)
#define CASE(opcode, arity, expression) \
    case opcode: \
        do { \
            V values[VECTORS], *result = SLOT(code[0])->vectors; \
            EACH_VECTOR values[v] = (V)(expression); \
            EACH_VECTOR result[v] = values[v]; \
            code += 1 + arity; \
        } while (--count); \
        break;

/* Runs to the end of the code and returns 1, or returns 0 once `budget` iterations of loops are spent. */
static int execute(Job *job, integer *budget) {
    char *slots = (char *)job->slots;
    const int *code = job->code + job->place;
    for (;;) {
        int opcode = code[0], count = code[1];
        code += 2;
        switch (opcode) {
        case END:
            job->place = 0;
            return 1;
        case LEAVE_UNLESS: {
            integer holds = 0;
            for (int lane = 0; lane < LANES; lane++) holds |= SLOT(*code)->bits[lane];
            code = holds ? code + 1 : job->code + count;
            break;
        }
        case REPEAT:
            code = job->code + (job->place = count);
            if (--*budget < 0) return 0;
            break;
        case LOOKUP:
            for (; count--; code += 4)
                for (int lane = 0; lane < LANES; lane++) {
                    double index = SLOT(code[1])->numbers[lane];
                    int entry = index > 0 ? index < code[3] ? (int)index : code[3] - 1 : 0;
                    SLOT(code[0])->numbers[lane] = job->tables[code[2] + entry];
                }
            break;
            OPERATORS
        }
    }
}

/* Returns 1 if the job is done. Otherwise another call goes on with it, which gives Python its turn to see Ctrl-C. */
int run(Job *job, integer budget) {
    char *slots = (char *)job->slots;
    for (; job->lane < job->lane_count; job->lane += LANES, job->turn = 0) {
        for (integer turns = job->turn + 1; job->turn < turns; job->turn++) {
            double *results[LANES];
            for (int k = 0; k < LANES; k++) {
                /* Spare lanes repeat the last one, and a lane that has finished repeats its last row. */
                integer number = job->lane + k < job->lane_count ? job->lane + k : job->lane_count - 1;
                Lane lane = job->lanes[number];
                integer row = job->order[lane.first + (job->turn < lane.count ? job->turn : lane.count - 1)];
                Slot *slot = job->slots;
                for (integer i = 0; i < job->row_arguments; i++) slot++->numbers[k] = job->by_row[row * job->row_arguments + i];
                for (integer i = 0; i < job->lane_arguments; i++) slot++->numbers[k] = job->by_lane[number * job->lane_arguments + i];
                results[k] = job->results + (lane.offset + row) * job->output_count;
                turns = lane.count > turns ? lane.count : turns;
            }
            if (!execute(job, &budget)) return 0;
            for (int k = 0; k < LANES; k++)
                for (integer i = 0; i < job->output_count; i++) results[k][i] = SLOT(job->outputs[i])->numbers[k];
        }
    }
    return 1;
}
