-- A key's limits, as in proxy/limits/local_rates.py. An admission is { id, key, rpm, tpm, max_inflight, tokens },
-- with 0 for no limit.

local MINUTE = 60000
local in_flight = key('in_flight')

-- The requests and tokens that are missing from the key's two buckets, after refilling them up to now.
local function drawn_by(admission)
  local stored = redis.call('HMGET', key('drawn', admission.key), 'at', 'requests', 'tokens', 'rpm', 'tpm')
  local minutes = math.max(0, now - (tonumber(stored[1]) or now)) / MINUTE
  local changed = tonumber(stored[4]) ~= admission.rpm or tonumber(stored[5]) ~= admission.tpm
  local function refilled(drawn, limit)
    drawn = math.min(tonumber(drawn) or 0, changed and limit or math.huge)
    return limit > 0 and math.max(0, drawn - minutes * limit) or 0
  end
  return refilled(stored[2], admission.rpm), refilled(stored[3], admission.tpm)
end

local function draw(admission, requests, tokens)
  if admission.rpm > 0 or admission.tpm > 0 then
    -- Kept until both buckets are full again, or for a year.
    local minutes = math.min(1 + (admission.tpm > 0 and tokens / admission.tpm or 0), 525600)
    local drawn = key('drawn', admission.key)
    redis.call('HSET', drawn, 'at', now, 'requests', requests, 'tokens', tokens, 'rpm', admission.rpm, 'tpm', admission.tpm)
    redis.call('PEXPIRE', drawn, math.ceil(minutes * MINUTE))
  end
end

local function exceeded_limit(admission, requests, tokens)
  if admission.rpm > 0 and requests + 1 > admission.rpm then
    return 'rpm'
  elseif admission.tpm > 0 and tokens + math.min(admission.tokens, admission.tpm) > admission.tpm then
    return 'tpm'
  elseif admission.max_inflight > 0 and count(in_flight, admission.key) >= admission.max_inflight then
    return 'max_inflight'
  end
end

local function release_admission(holder, id)
  local key_id = pop(key('claims', holder), id)
  if key_id then
    add(in_flight, key_id, -1)
  end
  return key_id
end

function steps.put_admission(id, key_id)
  redis.call('HSET', key('claims', replica), id, cjson.encode(key_id))
  add(in_flight, key_id, 1)
end

function steps.admit(admission, caps)
  if opens_in() > 0 then
    return false
  end
  local balances, short = balances_of(caps)
  local requests, tokens = drawn_by(admission)
  local refused_by = not short and exceeded_limit(admission, requests, tokens) or nil
  if not short and not refused_by then
    requests, tokens = requests + 1, tokens + admission.tokens
    draw(admission, requests, tokens)
    steps.put_admission(admission.id, admission.key)
  end
  return { balances = balances, left = { admission.rpm - requests, admission.tpm - tokens }, refused_by = refused_by }
end

function steps.settle(admission, used_tokens, caps, cost)
  if release_admission(replica, admission.id) and admission.tpm > 0 then
    local requests, tokens = drawn_by(admission)
    draw(admission, requests, math.max(0, tokens + used_tokens - admission.tokens))
  end
  release_hold(replica, admission.id)
  spend(caps, cost)
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('claims', holder))) do
    release_admission(holder, id)
  end
end
