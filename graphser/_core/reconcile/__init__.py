"""The steps of a load that run constructors: `survey`, `construct` and `apply_patches`.

The saved state alone gives the saved model. A constructor has something to add only when the code has
changed, when `skip=` left a member out, or when `override=` gives it other arguments. Otherwise it runs,
if at all, for its side effects, and its result is discarded.

| module | job |
|---|---|
| `survey` | which constructors have to run |
| `construct` | runs them, and gathers one patch for each node that needs one |
| `constructor_run` | runs a constructor after those of its arguments, and pairs its children with nodes |
| `additions`, with `hooks` | what becomes of members that the file lacks |
| `equal_calls` | after an upgrade, one constructor for all equal layers |
| `override`, with `comparison`, `edits` and `merging` | what `override=` changes |
| `override_checks` | tells of an override that came to nothing |
| `override_rules` | lets a library mend what depends on the members that an override changes |
| `adoption` | which objects that constructors made become the model's own |
| `patch` | applies the patches to the assembled model |
| `sandbox`, `budget`, `writes`, `read_once` | the conditions under which constructors run |

What they hand on is defined in `restore/construction.py` and `restore/patches.py`, since `assemble` and
`finish` read it too.
"""
