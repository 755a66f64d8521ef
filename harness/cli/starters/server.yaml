# Under `vary`, the first value of each axis is the baseline, and each other one is a run. `batch`
# requests are released together; `warm` sends each prompt once before, for the prefix cache; and
# there are repeats, since timing decides which requests share a step. More that you can add:
#
#   server.key_env: API_KEY        the variable that holds the key
#   server.start: [vllm, serve, M] lets detcheck restart the server, and vary its arguments
#   prompts: [{file: my.jsonl}]    your own
#   compare: {tolerance: 0.001}    excuses small gaps between logprobs
#   golden: golden.json            catches an upgrade that changes outputs; --update-golden writes it

# From 2 tokens to about 300. Two are longer than a cache's block, which may have 128.
prompts:
  - Name ten fruits
  - Why is the sky blue during the day and red at sunset?
  - Write a Python function that merges two sorted lists, and explain how it works.
  - Invent a name for a small bakery by the sea, and write a short advertisement for it.
  - >-
    A train leaves at 9:40 and travels 210 km at 84 km/h. A second train leaves the same station 25
    minutes later at 105 km/h. Which one arrives first, and by how many minutes? Show each step.
  - >-
    Rewrite this message so that it is polite and clear: "The report you sent on Tuesday is missing
    the March figures again, the totals on page four do not add up, and I cannot open the second
    attachment. I need all of it fixed before the meeting tomorrow morning."
  - >-
    Read these notes and say what the team should do first, and why. The town library moved its
    catalogue to a new system in the spring. Since then, about one search in twenty returns nothing,
    although the book is on the shelf. The staff noticed that it happens mostly with authors whose
    names have accents, and with titles that begin with a number. Overdue letters went out twice in
    June, and not at all in July. The self-service desk freezes when two cards are scanned within a
    second of each other. The council has money left for one small project.
  - >-
    Continue this story in the same style. The ferry had stopped running in November, as it did every
    year, and the island had settled into its winter habits. The shop opened for two hours after
    noon. The school had six pupils, one stove and a teacher who had meant to stay for a single term,
    nineteen years ago. On the second Sunday of December, the keeper of the weather station walked
    down to the pier to read the tide gauge, and found a rowing boat tied to the last ring. It was
    painted a dark green that nobody on the island used. The oars were stowed, the rope was new, and
    the knot was one that her grandfather had tried in vain to teach her. There were no footprints,
    though snow had fallen since midnight. Under the seat lay a tin box, and in the box were a
    compass without a needle, forty-one buttons sorted by size, and a timetable for a railway that had
    closed before she was born. Someone had underlined the 6:12 in pencil. She wrote down the height
    of the tide, because that was what she had come for, and then she stood for a while and looked at
    the grey line where the mainland ought to be. By the time she had climbed back to the station,
    smoke was rising from the chimney of the empty house on the point.
generate: {max_tokens: 12}
vary:
  batch: [1, 8]
  history: [cold, warm]
  repeats: 2
combine: [batch, history]
optional: [history]
diagnose: {threshold: false, shrink: false}
