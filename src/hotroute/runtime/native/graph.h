#ifndef HOTROUTE_GRAPH_H
#define HOTROUTE_GRAPH_H

#include "schedule.h"

/* The schedule as a CUgraphExec in which its branches overlap, or null if that failed. None of it has run. */
void *graph_instantiate(const Schedule *schedule);

#endif
