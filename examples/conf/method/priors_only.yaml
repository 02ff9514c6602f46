name: priors_only.PriorsOnly
foreground: 0.6
