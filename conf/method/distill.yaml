defaults:
  - /defaults/distill@_here_
