// Says what kind of cluster the page shows. `roost dashboard --ray` serves this path with `true`.
// A Ray cluster has only a status, with what waits and the nodes: the page must ask for no more.

export const OF_RAY = false;
