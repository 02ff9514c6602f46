defaults:
  - /defaults/cascade@_here_
